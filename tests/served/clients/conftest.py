import pytest

from tests.served.clients.script import CALLING, KEY, SPECIAL, TEMPLATE
from tests.support.checkpoints import save_reciting
from tests.support.servers import OUTRIDER, free_port, running


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Started as vLLM would be, with the model as its own draft."""
    model, port = save_reciting(tmp_path_factory.mktemp("reciting"), [CALLING], TEMPLATE, SPECIAL), free_port()
    flags = f"--model {model} --port {port} --served-model-name m --api-key other {KEY} --enable-chunked-prefill"
    flags += f" -sc.model {model} -sc.num_speculative_tokens 64 -sc.enable_adaptive_verification false"
    flags += " --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    flags += " --num-gpu-blocks-override 4096 --per-request-spec-decode-metrics summary --dtype float32"
    flags += " --log-format json --enable-scale-out"
    with running([*OUTRIDER, "serve", *flags.split()], port, tmp_path_factory.mktemp("server")) as started:
        started.http.headers["Authorization"], started.openai.api_key = f"Bearer {KEY}", KEY
        yield started
    log = started.log.read_text()
    assert KEY not in log and "Weather?" not in log and "Traceback" not in log
    assert log.count("only tune vLLM's insides") == 1
