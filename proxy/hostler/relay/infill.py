"""Fits a request to fill in the middle to the worker that has been granted."""

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.infill import with_markers
from hostler_backends.protocol.request import Request

from ..errors import HostlerError, Retry
from ..fleet import Worker
from ..offload import offload


async def spell_infill(worker: Worker, request: Request) -> Request:
    """Writes the markers for an engine or a llama-server. Any other worker is given the `suffix` as it came."""
    if Ability.INFILL not in request.needs or not worker.upstream.adapter.renders_prompts:
        return request
    markers = await worker.upstream.infill_markers()
    if markers is None:
        message = f"{worker.variant.model} has no tokens to fill in the middle. Use a code model, or send no `suffix`."
        raise HostlerError(400, "unsupported", message, param="suffix", retry=Retry.OTHER_VARIANT)
    return await offload(request.size, with_markers, request, markers)
