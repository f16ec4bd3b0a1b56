"""One tenant's traffic does not evict what another has cached within its share."""

import pytest
from core_rig import Rig
from samples.cache_traffic import HYBRID, words

from scheduler.core import events as ev
from scheduler.core.cost_model import CPU_PRIOR
from scheduler.core.kvcache import host_memory
from scheduler.core.kvcache.tenant_quotas import ACTIVE_S

# Each entry has the settings that make one part of the cache run out.
SHORTAGES = {
    "KV cells": {"host_tokens": 0},
    "KV cells, with some kept free for drafts": {"host_tokens": 0, "draft_rows": 16},
    "host memory": {"kv_tokens": 400, "host_tokens": 500},
    "host memory, with checkpoints": {"kv_tokens": 400, "host_tokens": 500, "pause": HYBRID},
    "a little of each": {"host_tokens": 100},
    "prefixes in the KV cache": {"kv_tokens": 9000, "host_tokens": 0, "cached_prefixes": 1},
    "prefixes in host memory": {"kv_tokens": 400, "max_host_nodes": 4},
}


def rig_with(**settings):
    usual = {"slots": 4, "kv_tokens": 500, "cached_prefixes": 32, "step_tokens": 128}
    return Rig(cost=CPU_PRIOR, **usual | settings)


def submit(rig, tenant, tokens, output=1, **more):
    return rig.add(output, tokens=tokens, tenant=tenant, scope=tenant.partition("/")[0], **more)


def cached_after_a_flood(rig, owner, flooders, idle_s=0.0, tokens=200, **owner_fields):
    """Returns the owner's cache hit after the flooders have run eight chats of two turns."""
    submit(rig, owner, words("own", tokens), **owner_fields)
    rig.finish()
    rig.now += idle_s
    for length in (60, 110):
        for chat in range(8):
            submit(rig, flooders[chat % len(flooders)], words(chat, length), 25, calls=True)
        rig.finish()
    id = submit(rig, owner, words("own", tokens + 10), **owner_fields)
    rig.finish()
    return rig.start_of(id).cached_tokens


@pytest.mark.parametrize(("owner", "flooder"), [("ann", "batch"), ("ui/ann", "ui/bob")])
@pytest.mark.parametrize("shortage", SHORTAGES)
def test_a_flood_evicts_only_its_own_prefixes(shortage, owner, flooder, monkeypatch):
    settings = SHORTAGES[shortage].copy()
    monkeypatch.setattr(host_memory, "_MAX_NODES", settings.pop("max_host_nodes", 4096))
    assert cached_after_a_flood(rig_with(**settings), owner, [flooder]) == 200


def test_more_names_buy_a_key_no_more_than_its_crowd():
    rig = rig_with(kv_tokens=300, host_tokens=700)
    people = [f"ui/{n}" for n in range(8)]
    assert cached_after_a_flood(rig, "ann", people, tokens=130) == 130


def test_a_share_goes_by_weight():
    def kept(weight):
        rig = rig_with(host_tokens=0)
        return cached_after_a_flood(rig, "ann", ["batch"], tokens=340, weight=weight)

    assert 200 < kept(1.0) <= 250 and kept(3.0) == 340


def test_a_tenant_that_has_gone_away_keeps_no_share():
    rig = rig_with(host_tokens=0)
    assert cached_after_a_flood(rig, "ann", ["batch"], idle_s=ACTIVE_S + 1) == 0


def test_idle_prefixes_hold_nobody_back_where_host_memory_can_take_them():
    rig = rig_with(host_tokens=450)
    submit(rig, "ann", words("own", 200))
    rig.finish()
    for chat in range(4):
        submit(rig, "batch", words(chat, 100), 5)
    rig.step()
    assert len(rig.replica_view.running) == 4 and not rig.events_of(ev.Paused)
