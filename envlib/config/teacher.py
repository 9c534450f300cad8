"""The `teacher` section."""

from typing import Self

from pydantic import Field, model_validator

from envlib.config.fields import Section, ServerUrl


class TeacherConfig(Section):
    """The `teacher` section: on-policy distillation from a model that has the policy's vocabulary."""

    model: str | None = Field(
        None,
        description="The teacher for [on-policy distillation](distillation.md): a Hugging Face name or a "
        "folder, which the trainer loads. With `base_url`, the name to request from that server.",
    )
    base_url: ServerUrl | None = Field(
        None, description="The URL of a server that holds the teacher, such as vLLM or `distaff infer`."
    )
    api_key: str | None = Field(
        None, repr=False, description="That server's bearer token. It is never saved or logged."
    )
    tokenizer: str | None = Field(
        None, description="The served teacher's tokenizer, if the server's own path does not exist here."
    )
    coef: float = Field(
        1.0, ge=0, description="The weight in a token's advantage of its log-ratio of teacher to policy."
    )
    reward_coef: float = Field(
        1.0, ge=0, description="The weight of the rewards' advantage. With 0, only the teacher is learned."
    )

    @property
    def enabled(self) -> bool:
        return bool(self.model or self.base_url)

    @property
    def local_model(self) -> str | None:
        """The teacher that the trainer loads itself, if there is one."""
        return None if self.base_url else self.model

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.base_url and (self.api_key or self.tokenizer):
            raise ValueError("api_key and tokenizer describe a served teacher, so they need base_url")
        if not self.enabled and (self.coef, self.reward_coef) != (1, 1):
            raise ValueError("coef and reward_coef need a teacher. Set model or base_url")
        return self
