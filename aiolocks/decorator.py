"""What `Client.locked` returns."""

import dataclasses
import functools
import inspect
import re
import string
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from enum import Enum
from typing import Any

from .locks import Lock


class _Names(string.Formatter):
    """Refuses a value whose text could differ for the same thing, since two such names would exclude nobody."""

    def get_field(self, field: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        value, key = super().get_field(field, args, kwargs)
        if type(value) not in (str, int) and (why := _unsteady(value, format)):
            raise TypeError(f"{{{field}}} cannot be part of a lock's name: {why}. Use an id, such as {{{field}.id}}")
        return value, key

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if conversion in ("r", "a") and (why := _unsteady(value, repr)):
            raise TypeError(f"!{conversion} cannot be part of a lock's name: {why}")
        return super().convert_field(value, conversion)


def _unsteady(value: Any, text: Callable[..., str]) -> str | None:
    """A value is trusted if its class says how to write it, or is one whose instances never change."""
    kind: Any = type(value)
    if isinstance(value, str | bytes | Enum | type):
        return None
    if isinstance(value, Set | Mapping):
        return f"the text of a {kind.__name__} depends on its order"
    if re.search(r" at 0x[0-9a-fA-F]{6}", text(value)) and not isinstance(value, tuple | list):
        return f"the text of a {kind.__name__} has an address in memory"
    own = kind.__str__.__qualname__ not in ("object.__str__", "BaseModel.__str__")
    if text is format and (own or kind.__format__ is not object.__format__):
        return None
    parts: Iterable[object] = ()
    if isinstance(value, tuple | list):
        parts, frozen = value, True
    elif dataclasses.is_dataclass(kind):
        parts = [getattr(value, field.name) for field in dataclasses.fields(kind) if field.repr]
        frozen = value.__dataclass_params__.frozen
    elif hasattr(kind, "model_fields"):
        parts, frozen = [getattr(value, name) for name in kind.model_fields], kind.model_config.get("frozen")
    else:
        frozen = value is None or kind.__hash__ not in (None, object.__hash__)
    if not frozen:
        return f"the text of a {kind.__name__} may change with its fields"
    return next(filter(None, (_unsteady(part, repr) for part in parts)), None)


_NAMES = _Names()


class Decorator:
    def __init__(self, template: str, lock: Callable[[str], Lock]) -> None:
        self._template = template
        self._lock = lock
        fields = (part[1] for part in string.Formatter().parse(template))
        self._fields = {re.split(r"[.\[]", field)[0] for field in fields if field is not None}

    def __call__[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        template, fields = self._template, self._fields
        title = getattr(function, "__qualname__", type(function).__name__)
        if not callable(function):
            raise TypeError(f"locked() decorates functions, not {title}")
        late = f"locked() cannot decorate {title}: its lock would end before its body began"
        inner = inspect.unwrap(function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"{late}, since it is a generator")
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        if unknown := sorted(fields - set(signature.parameters)):
            raise ValueError(f"the name {template!r} uses {{{unknown[0]}}}, which is no parameter of {title}")

        def lock_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lock:
            call = signature.bind(*args, **kwargs)
            if not fields <= call.arguments.keys():
                call.apply_defaults()
            return self._lock(_NAMES.vformat(template, (), call.arguments))

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            async with lock_for(args, kwargs):
                return await function(*args, **kwargs)  # type: ignore[misc]

        def blocking(*args: Any, **kwargs: Any) -> Any:
            with lock_for(args, kwargs):
                result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError(f"{late}, since it is a plain function that returns a coroutine")
            return result

        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        wrapper: Any = awaiting if is_async else blocking
        return functools.wraps(function)(wrapper)
