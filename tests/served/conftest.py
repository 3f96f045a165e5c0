import pytest

from tests.support.servers import NAME, OUTRIDER, free_port, running


# Even an idle Ray takes part of a core, so it ends with this folder's tests.
@pytest.fixture(scope="package")
def server(scripted, tmp_path_factory):
    """`outrider serve`, with the scripted model as its own draft."""
    port = free_port()
    flags = f"--port {port} --speculative-config.model {scripted} --speculative-config.num_speculative_tokens 8"
    flags += " --speculative-config.enable_adaptive_verification false"
    flags += " --async-scheduling --enable-prompt-tokens-details --num-gpu-blocks-override 4096 --dtype float32"
    flags += " --reasoning-parser qwen3"
    command = [*OUTRIDER, "serve", scripted, *flags.split(), "--served-model-name", NAME, "alias"]
    with running(command, port, tmp_path_factory.mktemp("server")) as started:
        yield started
    assert "A worker died" not in started.log.read_text(), "a clean stop must not read like a crash"
