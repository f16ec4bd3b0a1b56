"""The operator's choices that a server keeps from one run to the next."""

import pytest
from helpers import FORMATS, stop_server

from iq_console.server import operator_command_types

pytestmark = pytest.mark.usefixtures("no_predictor")


def test_the_screens_choices_survive_a_restart_unless_a_flag_or_an_edit_says_otherwise(
    start, config
):
    def controls_after_restart(**options):
        server = start(**options)
        stop_server(server)
        return server.service.controls.policy, server.service.controls.dial

    server = start()
    server.send(operator_command_types.SetPolicy("sejf"))
    server.send(operator_command_types.SetDial(2))
    server.send(operator_command_types.HoldTenant("b", True))
    stop_server(server)
    assert controls_after_restart() == ("sejf", 2)
    assert controls_after_restart(command_line_flags=frozenset({"policy"})) == ("boost", 2)
    config.write_text('[server]\npolicy = "fifo"\n')
    assert controls_after_restart(settings={"policy": "fifo"}) == ("fifo", 2)
    assert start().service.controls.held_tenants == ("b",)


def test_a_file_of_format_1_is_read_and_a_damaged_file_is_ignored(start, tmp_path):
    (tmp_path / "state").mkdir()
    for data, policy in (((FORMATS / "choices-1.json").read_bytes(), "sejf"), (b"{\xff", "boost")):
        (tmp_path / "state/choices.json").write_bytes(data)
        server = start()
        stop_server(server)
        assert server.service.controls.policy == policy
