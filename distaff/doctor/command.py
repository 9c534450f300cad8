"""`distaff doctor`: samples a few groups, and reports what would prevent the run from learning."""

import asyncio
import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import httpx
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distaff.doctor import findings
from distaff.doctor.findings import Finding
from distaff.doctor.memory import could_start, report_memory
from distaff.doctor.tool_calls import check_tool_calls
from distaff.environments import Environment, resolve_environments
from distaff.launcher.servers import running_servers, with_ports
from envlib.commands.cli import OFFLINE_WAIT_SECONDS
from envlib.config import RunConfig
from envlib.env.runner import EnvRunner
from envlib.runtime.errors import DistaffError, PromptTooLong, first_line
from envlib.runtime.pretrained import encode, load_tokenizer, model_folder
from envlib.runtime.terminal import printable
from envlib.types.episode import NO_LOSS
from envlib.types.group import ScoredDataGroup
from envlib.types.weight_version import WeightVersion
from modellib.attention_window import configured_window
from modellib.deferred import require_trainable
from modellib.loading import end_ids, load_model, pick_device, pick_dtype
from trainer.learner import Learner
from trainer.teacher import connect_teacher
from trainer.weight_sync.mismatch import PROBE, Threshold
from trainer.weight_sync.preflight import check_sampling, check_settings
from trainer.weight_sync.publisher import SHORT_PROMPT
from trainer.weight_sync.servers import ServerGroup

MISMATCH_SAMPLES = 16
_STYLES = {"ok": "green", "note": "yellow", "FAULT": "bold red"}


def doctor(config: RunConfig, gpu_gib: float | None, tokens: int | None, groups: int = 0) -> None:
    """Check a config, print the findings, and raise an error if any finding is a fault.

    If `groups` is 0, only memory is estimated. `gpu_gib` and `tokens` are passed to `report_memory`. No
    server's weights are changed, and no run directory is written.
    """
    if groups > 0 and not could_start(config):
        print("No groups are sampled, because the models alone are too large for this machine.")
        groups = 0
    if groups < 1:
        return report_memory(config, gpu_gib, tokens)
    trial = Trial(config, groups)
    trial.run()
    print()
    try:
        report_memory(config, gpu_gib, tokens or trial.longest_sample or None)
    except DistaffError as error:
        trial.report("memory", [Finding("FAULT", "memory", f"{error}.")])
    if trial.faults:
        raise DistaffError(f"fix the faults above before training: {', '.join(dict.fromkeys(trial.faults))}")
    print("No fault was found.")


class Trial:
    """Samples `groups` groups from each environment and checks them. `faults` lists the failed topics."""

    def __init__(self, config: RunConfig, groups: int) -> None:
        self._config, self._groups = with_ports(config), groups
        self._starts_servers = not config.inference.urls
        self._console = Console(highlight=False, markup=False, emoji=False)
        self.faults: list[str] = []
        self.longest_sample = 0

    def run(self) -> None:
        config = self._config
        envs = resolve_environments(config)
        model_folder(name := config.required_model())
        self._console.print(printable(f"Sampling {self._groups} groups of {', '.join(envs)} on {name}."))
        with ExitStack() as stack:
            if self._starts_servers:
                logs = stack.enter_context(tempfile.TemporaryDirectory(prefix="distaff-"))
                stack.enter_context(running_servers(config, Path(logs)))
            self._tokenizer, self._learner = load_tokenizer(name), self._build_learner()
            self.report("servers", [server_check := self._check_servers(), *self._check_teacher()])
            if server_check.verdict != "FAULT":
                for env_name, env in envs.items():
                    self.report(env_name, asyncio.run(self._check_env(env)))

    def report(self, title: str, results: list[Finding]) -> None:
        """Print a table of findings, and record the topics of those that are faults."""
        table = Table.grid(padding=(0, 2))
        for column, width in enumerate((5, 17, None)):
            table.add_column(width=width, overflow="fold", no_wrap=column < 2)
        for finding in results:
            verdict = Text(finding.verdict, _STYLES[finding.verdict])
            table.add_row(verdict, Text(finding.topic), Text(printable(finding.text, newline="\n")))
        self._console.print(Text(f"\n{printable(title)}", "bold"))
        self._console.print(table)
        self.faults += [finding.topic for finding in results if finding.verdict == "FAULT"]

    def _build_learner(self) -> Learner:
        """Build a single-device learner, which is used only to compute the trainer's log-probabilities."""
        trainer, window = self._config.trainer, configured_window(self._config.inference)
        device = pick_device(trainer.device)
        require_trainable(name := self._config.required_model())
        model = load_model(name, device, pick_dtype(trainer.dtype, device), trainer.load_in_4bit)
        overrides = {"ranks": 1, "tensor_parallel": 1, "compile": False, "optimizer": "adamw"}
        return Learner(model, trainer.model_copy(update=overrides), None, window)

    def _check_servers(self) -> Finding:
        servers = ServerGroup(self._config)
        self._all_fp32 = self._learner.dtype.itemsize == 4
        for server in servers.all:
            try:
                server.read_version()
                server.describe()
                check_settings(server, self._config, self._learner.model, self._tokenizer)
                if not servers.access.retokenize:
                    prompt = encode(self._tokenizer, PROBE)[:SHORT_PROMPT]
                    check_sampling(server, WeightVersion(0), prompt, self._learner)
            except httpx.TransportError as error:
                problem = f"{server.url} does not respond ({first_line(error)})"
                return Finding("FAULT", "servers", f"{problem}. Start it, or correct inference.urls.")
            except DistaffError as error:
                return Finding("FAULT", "servers", f"{error}.")
            self._all_fp32 &= server.is_float32()
        return Finding("ok", "servers", "The servers respond, with the trainer's model and tokenizer.")

    def _check_teacher(self) -> list[Finding]:
        if not self._config.teacher.enabled:
            return []
        try:
            connect_teacher(self._config)
        except DistaffError as error:
            return [Finding("FAULT", "teacher", f"{error}.")]
        return [Finding("ok", "teacher", "The teacher has the policy's vocabulary.")]

    async def _check_env(self, environment: Environment) -> list[Finding]:
        never_aborting = environment.config.model_copy(update={"max_error_share": 1})
        env = environment.cls(never_aborting, environment.servers)
        runner = EnvRunner(env, self._config.seed, OFFLINE_WAIT_SECONDS)
        try:
            await runner.start()
            by_task = await asyncio.gather(*map(runner.groups, range(self._groups)))
        except PromptTooLong as error:
            return [Finding("FAULT", "prompts", f"The prompts are too long: {error}.")]
        except DistaffError as error:
            return [Finding("FAULT", "start", f"{error}.")]
        sampled = [group for groups in by_task for group in groups]
        scored = [group for group in sampled if group.tokens]
        eos_ids = end_ids(self._learner.model, self._tokenizer)
        lengths = [len(tokens) for group in scored for tokens in group.tokens]
        self.longest_sample = max([self.longest_sample, *lengths])
        custom_hooks = runner.episodes.overrides("get_next_item") or runner.episodes.overrides("evaluate")
        results = [
            tokenizer_check := findings.tokenizers(env.tokenizer, self._tokenizer),
            findings.chat_template(env.tokenizer, env.config.chat_template_kwargs, eos_ids, used=not scored),
            *check_tool_calls(env.tokenizer, env.config.chat_template_kwargs),
            findings.held_out(env.cached_tasks("train"), env.cached_tasks("eval"), custom_hooks),
            *findings.errors(sampled),
        ]
        if not scored:
            return [*results, Finding("FAULT", "rewards", "No episode was scored. Fix the faults above.")]
        for check in (findings.rewards, findings.length_limit, findings.reward_by_length):
            results.append(finding := check(scored))
            if self._config.teacher.enabled and finding.verdict == "FAULT":
                results[-1] = Finding(
                    "note", finding.topic, f"The teacher still gives a signal. {finding.text}"
                )
        if tokenizer_check.verdict != "FAULT":
            results.append(self._check_mismatch(scored))
        return results

    def _check_mismatch(self, groups: list[ScoredDataGroup]) -> Finding:
        """Compare the servers' log-probabilities with the trainer's, on evenly spaced samples."""
        topic = "logprob mismatch"
        recorded = [group for group in groups if group.inference_logprobs]
        samples = [(group, index) for group in recorded for index in range(len(group.tokens))]
        if not samples:
            text = "The groups have no log-probabilities to check the servers with. `rollout` records them."
            return Finding("note", topic, text)
        differences = []
        for group, index in samples[:: math.ceil(len(samples) / MISMATCH_SAMPLES)]:
            positions = [n for n, label in enumerate(group.masks[index]) if label != NO_LOSS]
            start, rollout_logprobs = positions[0], group["inference_logprobs"][index]
            logprobs = self._learner.compute_logprobs(group.tokens[index], start, group.temperature_of(index))
            differences += [abs(logprobs[n - start] - rollout_logprobs[n]) for n in positions]
        mismatch = fmean(differences)
        text = f"The server's and the trainer's log-probabilities differ by {mismatch:.2g} per token."
        if limit := Threshold(self._config.trainer).exceeded(mismatch, self._all_fp32):
            advice = "Restart the server on this model. If it is quantized, raise trainer.max_logprob_gap."
            return Finding("FAULT", topic, f"{text} The limit is {limit:.2g}. {advice}")
        return Finding("ok", topic, text)
