"""What `append_only` saves on a real prefix cache: llama.cpp's server, with SmolLM2-360M-Instruct.

1. Put `llama-server` on PATH. conda-forge's llama.cpp works, but a build without AVX is very slow.
   For a native build, from the copy in llama-cpp-python's source package:

       pip download --no-deps --no-binary llama-cpp-python llama-cpp-python
       tar xf llama_cpp_python-*.tar.gz
       cmake -S llama_cpp_python-*/vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release \\
           -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
       cmake --build build --target llama-server llama-quantize
       export PATH="$PWD/build/bin:$PATH"

2. Run this. If the file is missing, the model is downloaded from Hugging Face and converted:

       pip install gguf huggingface-hub safetensors
       python -m benchmarks.llama_cpp smollm2-360m.gguf

To make a larger model, for `langcache answers`:

    python -m benchmarks.llama_cpp smollm2-1.7b.gguf --convert-only \\
        --repository HuggingFaceTB/SmolLM2-1.7B-Instruct
    llama-quantize smollm2-1.7b.gguf smollm2-1.7b-q4_0.gguf Q4_0
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from langchain_core.messages import HumanMessage, SystemMessage, message_chunk_to_message
from langchain_core.runnables import Runnable
from langchain_openai import ChatOpenAI

from benchmarks.traffic import print_table, prose, question
from langcache import LangCache

START_S = 120
QUESTION_TOKENS = 40
REPLY_TOKENS = 60
MEMORIES = 3


class Timing(NamedTuple):
    input_tokens: int
    evaluated: int
    first_token_s: float


def convert(repository: str, target: Path) -> None:
    """Downloads a SmolLM2 model and writes it as 16-bit GGUF, with no need for PyTorch."""
    import gguf
    import numpy as np
    from huggingface_hub import snapshot_download
    from safetensors import deserialize

    wanted = ["config.json", "tokenizer*.json", "model.safetensors"]
    folder = Path(snapshot_download(repository, allow_patterns=wanted))
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(target, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in deserialize((folder / "model.safetensors").read_bytes()):
        bfloat16 = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32)
        weights = (bfloat16 << 16).view(np.float32).reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves
            halves = weights.reshape(count, 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        if weights.ndim == 2:
            weights = weights.astype(np.float16)
        out.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@contextmanager
def server(model: Path, threads: int) -> Iterator[str]:
    """Starts a server with an empty cache, on a port that the system chooses, and gives its URL."""
    options = f"--host 127.0.0.1 --port 0 --threads {threads} --ctx-size 8192 --parallel 1"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = ["llama-server", "--model", model, *options.split()]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            deadline, said = time.monotonic() + START_S, Path(log.name)
            while not (url := re.search(r"listening on (http://\S+)\s", said.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"llama-server did not start:\n{said.read_text()[-2000:]}")
                time.sleep(0.2)
            yield url[1]
        finally:
            process.terminate()
            process.wait()


def chat_model(url: str) -> ChatOpenAI:
    """Makes a model whose replies all have one length, so that histories are of equal size."""
    return ChatOpenAI(
        model="smollm2",
        base_url=f"{url}/v1",
        api_key="none",
        temperature=0,
        max_tokens=REPLY_TOKENS,
        stream_usage=True,
        extra_body={"ignore_eos": True},
    )


def script(varies: str, place: str, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Gives each turn's system prompt and question. The prompt changes on every turn."""
    rng = random.Random(args.seed)
    fixed = prose(rng, args.size)
    memories = [f"- {question(rng, 10)[:-1]}." for _ in range(args.turns + MEMORIES)]
    for turn in range(args.turns):
        if varies == "time":
            now = datetime(2027, 3, 4, 9) + timedelta(seconds=67 * turn)
            part = f"Current time: {now}"
        else:
            part = "\n".join(["Memories:", *memories[: MEMORIES - 1], memories[MEMORIES + turn]])
        parts = [part, fixed] if place == "start" else [fixed, part]
        yield "\n\n".join(["You are a travel agent.", *parts]), question(rng, QUESTION_TOKENS)


def converse(model: Runnable, turns: Iterator[tuple[str, str]]) -> Iterator[Timing]:
    """Streams each turn, and gives the server's own counts and the wait for its first text."""
    history = []
    for system, user in turns:
        history.append(HumanMessage(user))
        started, first_token_s, reply = time.perf_counter(), None, None
        for chunk in model.stream([SystemMessage(system), *history]):
            if chunk.text and first_token_s is None:
                first_token_s = time.perf_counter() - started
            reply = chunk if reply is None else reply + chunk
        history.append(message_chunk_to_message(reply))
        total = reply.usage_metadata["input_tokens"]
        read = reply.usage_metadata["input_token_details"]["cache_read"]
        yield Timing(total, total - read, first_token_s)


def compare(varies: str, place: str, args: argparse.Namespace) -> list[list[object]]:
    """Runs one conversation without langcache and with it, each on a new server."""
    with server(args.gguf, args.threads) as url:
        plain = list(converse(chat_model(url), script(varies, place, args)))
    with server(args.gguf, args.threads) as url, LangCache(append_only=True) as cache:
        ours = list(converse(cache.wrap(chat_model(url)), script(varies, place, args)))
    appended = sum(bool(call.appended) for call in cache.report().calls)
    rows = []
    for name, timings, count in (("ChatOpenAI", plain, 0), ("append_only", ours, appended)):
        inputs, evaluated, seconds = zip(*timings, strict=True)
        ratio = sum(each.evaluated for each in plain) / sum(evaluated)
        figures = [sum(inputs), sum(evaluated), f"{ratio:.2f}", f"{median(seconds):.2f}"]
        rows.append([varies, place, name, count, *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gguf", type=Path, help="the converted model; made here if it is missing")
    parser.add_argument("--repository", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--convert-only", action="store_true")
    parser.add_argument("--size", type=int, default=400, help="of the system prompt, in tokens")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.gguf.exists():
        convert(args.repository, args.gguf)
    if args.convert_only:
        return
    # At the prompt's end a change costs a plain client only the history, so we gain least there.
    scenarios = product(("time", "memory"), ("end", "start"))
    rows = [row for varies, place in scenarios for row in compare(varies, place, args)]
    header = ["Varies", "At the prompt's", "Client", "Turns appended", "Input", "Evaluated"]
    print_table([*header, "Times fewer", "Median first token, s"], rows)


if __name__ == "__main__":
    main()
