"""Sending an `openai` SDK call's prompt as token ids, where a server would tokenize its text wrongly.

vLLM turns every control token in a text into the real token, and adds BOS to a text that has one already.
Any other request is sent as it is.
"""

from typing import Any

from envlib.runtime.control_tokens import Placeholders, control_tokens, literal_spans
from envlib.runtime.errors import DistaffError
from envlib.runtime.pretrained import decode, encode, render_chat, usual_special_tokens

_SHARED_FIELDS = {
    *("model", "n", "temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "user", "timeout", "extra_headers", "extra_query", "extra_body"),
}
"""The fields that mean the same in a chat and in a plain completion."""
_CHAT_FIELDS = {"messages", "max_tokens", "max_completion_tokens"}
_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message")


def exact_prompt(tokenizer: Any, prompt: Any) -> Any:
    """Return a completion's `prompt`, as token ids if a text in it has BOS or a literal control token."""
    texts = [prompt] if isinstance(prompt, str) else prompt
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        return prompt
    bos = decode(tokenizer, usual_special_tokens(tokenizer)[0])
    if not any(literal_spans(text) or (bos and text.startswith(bos)) for text in texts):
        return prompt
    ids = [encode(tokenizer, text, add_special_tokens=True) for text in texts]
    return ids[0] if isinstance(prompt, str) else ids


def chat_as_completion(tokenizer: Any, request: dict[str, Any], context: int | None) -> dict[str, Any] | None:
    """Return a chat request as a completion of token ids, or `None` if it spells out no control token."""
    placeholders = Placeholders(control_tokens(tokenizer))
    placeholders.in_data(request.get("tools"))
    for message in request["messages"]:
        placeholders.in_message(message)
    if not placeholders.hidden:
        return None
    if unsupported := sorted(key for key in request.keys() - _SHARED_FIELDS - _CHAT_FIELDS if request[key]):
        raise DistaffError(
            f"the chat spells out the control token {placeholders.hidden[0]}, which vLLM would read as a "
            f"real one. It can be sent as text only without `{unsupported[0]}`, or with `policy.chat`"
        )
    extra = dict(request.get("extra_body") or {})
    options = extra.pop("chat_template_kwargs", None) or {}
    options = options | {key: extra.pop(key) for key in _TEMPLATE_FIELDS if key in extra}
    ids = encode(tokenizer, render_chat(tokenizer, list(map(_with_one_text, request["messages"])), **options))
    # A plain completion's default is 16 tokens, whereas a chat's is the rest of the context.
    rest = max(1, context - len(ids)) if context else None
    max_tokens = request.get("max_completion_tokens") or request.get("max_tokens") or rest
    shared = {key: value for key, value in request.items() if key in _SHARED_FIELDS}
    return shared | {"prompt": ids, "max_tokens": max_tokens, "extra_body": extra or None}


def completion_as_chat(response: Any) -> Any:
    """Convert the response to `chat_as_completion`'s request into the SDK's `ChatCompletion`."""
    from openai.types.chat import ChatCompletion

    body = response.to_dict(warnings=False)
    for choice in body["choices"]:
        choice |= {"message": {"role": "assistant", "content": choice.pop("text")}, "logprobs": None}
    return ChatCompletion.construct(**body | {"object": "chat.completion"})


def _with_one_text(message: Any) -> dict[str, Any]:
    """Join a message's text parts, as the server would."""
    content = (fields := dict(message)).get("content") or ""
    if not isinstance(content, str) and not all("text" in part for part in content):
        raise DistaffError("a chat that spells out a control token can have only text parts")
    text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    return fields | {"content": text}
