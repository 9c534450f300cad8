"""A harness for verifiers' current API that runs the library's chat loop, with its tools, in this process.

The library's `null` harness runs the same loop in a new Python process for each episode, in a virtual
environment that it downloads on first use.
"""

import argparse
from contextlib import AsyncExitStack
from typing import Any

import httpx
import verifiers.v1 as vf
from openai import APIStatusError, AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils import compaction, core, mcp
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
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or [])
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        flags = argparse.Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        async with AsyncExitStack() as stack:
            # Every address here is plain HTTP on loopback, and loading the certificates takes 20 ms.
            http = httpx.AsyncClient(timeout=None, trust_env=False, verify=False)
            await stack.enter_async_context(http)
            client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, max_retries=0)  # type: ignore[arg-type]
            tools, dispatch, connections = await mcp.connect_mcp({"mcpServers": servers}, stack)
            model = compaction.Compactor(client, ctx.model, tools, False, None)
            try:
                await core.run_chat_loop(flags, model, messages, dispatch, connections, http)
            except (APIStatusError, RuntimeError) as error:  # also how a task's stop condition ends the loop
                return ProgramResult(exit_code=1, stdout="", stderr=f"{type(error).__name__}: {error}")
        return ProgramResult(exit_code=0, stdout="", stderr="")
