"""A real OpenEnv server, for one session at a time. Its argument is the port."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    text: str


class Heard(Observation):
    message: str


class Echo(Environment):
    def reset(self, seed=None, **kwargs):
        self.turns = 0
        return Heard(message=f"Say something about {seed}.")

    def step(self, action, **kwargs):
        if action.text == "crash":
            raise OSError("the disk is full")
        if action.text == "bad observation":
            return Heard(message=None)
        self.turns += 1
        return Heard(message="Go on.", reward=len(action.text), done=self.turns == 2)

    @property
    def state(self):
        return State()


uvicorn.run(create_fastapi_app(Echo, Say, Heard), host="127.0.0.1", port=int(sys.argv[1]))
