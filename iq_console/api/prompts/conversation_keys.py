"""What a request says of the conversation that it belongs to, and what it says in passing."""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from scheduler.models.chat.render.normalize_messages import Message
from scheduler.task import ConversationHints

# Codex's, OpenCode's and Claude Code's.
_KEY_HEADERS = ("session-id", "session_id", "x-session-id", "x-claude-code-session-id")
# Claude Code opens its system prompt with this. It changes at each request, and is for billing.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:(?: *\w+=[^;\s]*;?)*\s*", re.I)


def strip_billing_line(system: str) -> str:
    return _BILLING_LINE.sub("", system)


def hash_client_key(given: Any) -> str:
    """A client's name for a conversation is its own business, and of any length."""
    if not given or not isinstance(given, str):
        return ""
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:32]


def conversation_key_from_headers(headers: Mapping[str, str]) -> str:
    return hash_client_key(next(filter(None, map(headers.get, _KEY_HEADERS)), ""))


def identify_conversation(messages: Sequence[Message], key: Any) -> ConversationHints:
    first = next((m["content"] for m in messages if m["role"] == "user"), "")
    return ConversationHints(
        key=hash_client_key(key),
        opening=1 + zlib.crc32(first.encode(errors="replace")),
        continues=any(message["role"] == "assistant" for message in messages),
    )
