"""A route that generates text, as a later vLLM or a plugin might add. It is for --middleware."""

from starlette.responses import JSONResponse

NEW_ROUTE = "/v1/new"


async def generate(request):
    from vllm import SamplingParams

    prompt = {"prompt_token_ids": (await request.json())["token_ids"]}
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
    async for output in request.app.state.engine_client.generate(prompt, params, "new"):
        tokens = list(output.outputs[0].token_ids)
    return JSONResponse(tokens)


class AddsRoute:
    def __init__(self, app):
        self._app = app
        self._has_added = False

    async def __call__(self, scope, receive, send):
        if not self._has_added:
            self._has_added = True
            scope["app"].add_route(NEW_ROUTE, generate, methods=["POST"])
        await self._app(scope, receive, send)
