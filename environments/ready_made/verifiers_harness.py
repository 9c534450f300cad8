"""A harness for verifiers' current API that runs a chat, with the task's tools, in this process.

The library's `null` harness runs such a chat in a new Python process for each episode, in a virtual
environment that it downloads on first use.
"""

import json
from contextlib import AsyncExitStack
from typing import Any

import httpx
import verifiers.v1 as vf
from openai import APIStatusError, AsyncOpenAI, omit
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils import core, mcp
from verifiers.v1.runtimes import ProgramResult

__all__ = ["InProcessHarness"]


class InProcessHarness(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages: list[Any] = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or [])
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            # Every address here is plain HTTP on loopback, and loading the certificates takes 20 ms.
            http = httpx.AsyncClient(timeout=None, trust_env=False, verify=False)
            await stack.enter_async_context(http)
            client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, max_retries=0)  # type: ignore[arg-type]
            tools, dispatch, connections = await mcp.connect_mcp({"mcpServers": servers}, stack)

            async def answer(call: Any) -> Any:
                if tool_interception_url:  # the task may deny the call, and give a result in its place
                    decision = await core.gate_tool_call(http, tool_interception_url, secret, call)
                    if decision["action"] == "deny":
                        return decision["message"]
                name, arguments = call.function.name, json.loads(call.function.arguments)
                content = f"There is no tool called {name}."
                if name in dispatch:
                    content = await mcp.call_mcp(connections, dispatch, name, arguments)
                return {"role": "tool", "tool_call_id": call.id, "name": name, "content": content}

            try:
                while True:
                    reply = await client.chat.completions.create(
                        model=ctx.model, messages=messages, tools=tools or omit
                    )
                    messages.append((message := reply.choices[0].message).model_dump(exclude_none=True))
                    if not message.tool_calls:
                        return ProgramResult(exit_code=0, stdout="", stderr="")
                    for call in message.tool_calls:
                        messages.append(await answer(call))
            except (APIStatusError, RuntimeError) as error:  # also how a task's stop condition ends the loop
                return ProgramResult(exit_code=1, stdout="", stderr=f"{type(error).__name__}: {error}")
