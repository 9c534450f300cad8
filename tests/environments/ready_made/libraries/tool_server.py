"""A real OpenEnv server whose actions are calls of MCP tools. Its argument is the port."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Doubler(MCPEnvironment):
    def __init__(self):
        tools = FastMCP("doubler")

        @tools.tool
        def double(number: int) -> int:
            """Double a number."""
            return 2 * number

        super().__init__(tools)

    def reset(self, seed=None, **kwargs):
        return Observation(metadata={"goal": "Double 21."})

    async def step_async(self, action, **kwargs):
        observation = await super().step_async(action, **kwargs)
        if isinstance(action, CallToolAction) and "42" in str(observation.result):
            observation.reward, observation.done = 1.0, True
        return observation

    def _step_impl(self, action, **kwargs):
        raise NotImplementedError

    @property
    def state(self):
        return State()


app = create_fastapi_app(Doubler, CallToolAction, CallToolObservation)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
