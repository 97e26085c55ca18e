"""A port that is taken between being picked and being bound fails a test at random."""

import socket
import subprocess
import sys

from tests.support.ports import automatic_ports, free_port


def test_a_free_port_is_given_to_nobody_else():
    script = "from tests.support.ports import free_port; print(free_port())"
    ports = [free_port(), free_port(), int(subprocess.check_output([sys.executable, "-c", script]))]
    assert len(set(ports)) == 3
    with socket.create_server(("127.0.0.1", 0)) as any_port:
        assert any_port.getsockname()[1] in automatic_ports()
    assert not any(port in automatic_ports() for port in ports)
