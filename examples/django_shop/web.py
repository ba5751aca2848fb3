from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

import aiolocks

application = get_wsgi_application()

from .till import sell  # noqa: E402 (models need the application)


@require_POST
def buy(request, item):
    try:
        left = sell(item)
    except aiolocks.LockTimeout, aiolocks.LockLost:  # nothing was committed
        return JsonResponse({"detail": "Busy; try again."}, status=409)
    if left is None:
        return JsonResponse({"detail": "Sold out."}, status=410)
    return JsonResponse({"left": left})


urlpatterns = [path("buy/<slug:item>", buy)]
