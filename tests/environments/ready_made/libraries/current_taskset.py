"""An endless taskset of verifiers' current API, with an optional tool. The reward is the reply's length."""

import itertools

import verifiers.v1 as vf

__all__ = ["Lengths"]


class Adder(vf.Toolset[vf.ToolsetConfig]):
    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        return a + b


class LengthConfig(vf.TaskConfig):
    tools: bool = False


class Length(vf.Task[vf.TaskData, vf.State, LengthConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Adder(vf.ToolsetConfig())] if config.tools else []

    @vf.reward(weight=0.5)
    async def length(self, trace):
        if trace.last_reply == "crash":
            raise OSError("the grader is down")
        return len(trace.last_reply)


class LengthsConfig(vf.TasksetConfig):
    task: LengthConfig = LengthConfig()


class Lengths(vf.Taskset[Length, LengthsConfig]):
    INFINITE = True

    def load(self):
        for number in itertools.count():
            yield Length(vf.TaskData(prompt=f"Say {number}."), self.config.task)


if __name__ == "__main__":
    Adder.run()
