"""Finds the hints that tell which conversation a request continues, such as a session header.

The scheduler uses the hints to keep a conversation's prefix cached between its turns.
"""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from scheduler.models.chat.render.normalize_messages import Message
from scheduler.task import ConversationHints

# Codex, OpenCode and Claude Code name their sessions in these headers.
_SESSION_HEADERS = ("session-id", "session_id", "x-session-id", "x-claude-code-session-id")
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:(?: *\w+=[^;\s]*;?)*\s*", re.I)


def identify_conversation(messages: Sequence[Message], client_key: Any) -> ConversationHints:
    """Returns the clues by which the scheduler links a chat to its earlier requests.

    They are a hash of the request's `prompt_cache_key` (`client_key`), a hash of the first user
    message, and whether the chat has an answer in it yet.
    """
    first_user_text = next((m["content"] for m in messages if m["role"] == "user"), "")
    return ConversationHints(
        key=hash_client_key(client_key),
        opening=1 + zlib.crc32(first_user_text.encode(errors="replace")),  # Zero means no chat.
        continues=any(message["role"] == "assistant" for message in messages),
    )


def conversation_key_from_headers(headers: Mapping[str, str]) -> str:
    """Returns the hash of a coding agent's session id, or "" if no header has one."""
    for name in _SESSION_HEADERS:
        if headers.get(name):
            return hash_client_key(headers[name])
    return ""


def hash_client_key(client_key: Any) -> str:
    """Hashes a string that a client chose, such as a session id, to keep it short and private."""
    if not client_key or not isinstance(client_key, str):
        return ""
    return hashlib.sha256(client_key.encode(errors="replace")).hexdigest()[:32]


def strip_billing_line(system_prompt: str) -> str:
    """Removes the billing line with which Claude Code starts its system prompt.

    The line changes with each request, so it would make every turn miss the prefix cache.
    """
    return _BILLING_LINE.sub("", system_prompt)
