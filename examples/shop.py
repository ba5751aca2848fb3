"""A shop that never oversells, however many workers it has and whenever a request is cut off.

    AIOLOCKS_URL=redis://localhost SHOP_FOLDER=stock uvicorn examples.shop:app --workers 4

An item is a file in SHOP_FOLDER that holds the number in stock.
"""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import fastapi
from fastapi.responses import JSONResponse

import aiolocks

locks = aiolocks.connect(os.environ["AIOLOCKS_URL"])
Item = Annotated[str, fastapi.Path(pattern=r"^\w+$")]


@asynccontextmanager
async def lifespan(app):
    async with locks:
        yield


class CancelOnDisconnect:
    """Stops work on a request whose client has gone. The requests here have no body to read."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        async with asyncio.TaskGroup() as tasks:
            handler = tasks.create_task(self.app(scope, receive, send))
            while (await receive())["type"] != "http.disconnect":
                pass
            handler.cancel()


app = fastapi.FastAPI(lifespan=lifespan)
app.add_middleware(CancelOnDisconnect)


@app.exception_handler(aiolocks.LockTimeout)
async def busy(request, error):
    return JSONResponse({"detail": "Busy; try again."}, status_code=409)


@app.post("/buy/{item}")
@locks.locked("stock:{item}", timeout=2)
async def buy(item: Item):
    stock = Path(os.environ["SHOP_FOLDER"], item)
    left = int(stock.read_text()) if stock.exists() else 0
    if left == 0:
        raise fastapi.HTTPException(410, "Sold out.")
    await asyncio.sleep(0.01)  # the payment
    stock.write_text(str(left - 1))
    with stock.with_suffix(".sold").open("a") as sales:
        sales.write(f"{left}\n")
    return {"left": left - 1}
