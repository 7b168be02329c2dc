"""The OpenAI API, through the real client."""

import json
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from helpers import greedy, logits
from sample_pictures import data_url, noise
from serving import running, wait_until

from kimi_k3 import KimiK3Processor, TikTokenTokenizer
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL
from kimi_k3.server.defaults import GenerationSettings
from kimi_k3.server.replies import StopStrings
from kimi_k3.server.sampling import Sampler

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Get the weather in a city", "parameters": PARAMETERS},
    }
]
TOKENIZER = TikTokenTokenizer.from_pretrained(MODEL)
ENDLESS = {"logit_bias": {str(x): -100 for x in range(2304, 2310)}, "max_tokens": 1500}


@pytest.fixture(scope="module")
def client():
    with running("--prompt-chunk", 64, "--max-context", 2000) as client:
        yield client


def said(text):
    return [{"role": "user", "content": text}]


def chat(client, messages, **options):
    return client.chat.completions.create(model="demo", messages=messages, **{"temperature": 0} | options)


def complete(client, prompt, **options):
    return client.completions.create(model="demo", prompt=prompt, **{"temperature": 0} | options)


def streamed(client, messages, **options):
    with client.chat.completions.stream(model="demo", messages=messages, **{"temperature": 0} | options) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def post(client, route, body, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx.post(
        f"{client.base_url}{route}", content=content, headers={"content-type": "application/json"} | headers
    )


def test_a_streamed_chat_with_reasoning_a_tool_call_and_its_result(client):
    messages = said("What is the weather in Paris?")
    first = streamed(client, messages, tools=TOOLS)
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and first.message.reasoning_content
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    *chunks, last = chat(client, messages, tools=TOOLS, stream=True, stream_options={"include_usage": True})
    assert "sunny" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert last.usage.prompt_tokens > last.usage.prompt_tokens_details.cached_tokens > last.usage.prompt_tokens / 2


def test_the_reply_is_that_of_generate(client):
    messages = [{"role": "system", "content": "Be <|end_of_msg|> brief."}, *said("Tell me a story")]
    options = {
        "reasoning_effort": "low",
        "response_format": {"type": "json_object"},
        "tools": TOOLS,
        "tool_choice": "none",
    }
    ids = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options).input_ids
    expected = TOKENIZER.parse_response(greedy(client.engine.model, ids, 30)[0, ids.shape[1] :], prefix=ids[0])
    reply = chat(client, [messages[0] | {"role": "developer"}, messages[1]], max_completion_tokens=30, **options)
    assert reply.usage.prompt_tokens == ids.shape[1]
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content or "") == (expected["reasoning_content"], expected["content"])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.mostly_slow
def test_streamed_and_whole_replies_are_the_same(client, seed):
    halves = {str(token): 100 for token in TOKENIZER.encode("é海")}  # so that characters are often cut or broken
    options = {
        "logit_bias": halves,
        "temperature": 2,
        "top_p": 1,
        "seed": seed,
        "max_tokens": 150,
        "frequency_penalty": 2,
    }
    options |= {"reasoning_effort": "none" if seed % 2 else "max", "logprobs": True, "top_logprobs": 2}
    whole = chat(client, said("Hi"), **options).choices[0]
    parts = list(chat(client, said("Hi"), stream=True, **options))
    channel = "content" if seed % 2 else "reasoning_content"
    text = "".join(getattr(part.choices[0].delta, channel, None) or "" for part in parts)
    assert text == getattr(whole.message, channel) and "é" in text
    assert bytes(b for x in whole.logprobs.model_dump()[channel] for b in x["bytes"]).decode(errors="replace") == text
    assert whole.finish_reason == parts[-1].choices[0].finish_reason == "length"


def test_completions_with_logprobs_stops_and_several_prompts(client):
    model, ids = client.engine.model, TOKENIZER("The old man", return_tensors="pt").input_ids
    output = greedy(model, ids, 16)
    text, choice = TOKENIZER.decode(output[0, ids.shape[1] :]), complete(client, "The old man", logprobs=2).choices[0]
    assert (choice.text, choice.finish_reason, "".join(choice.logprobs.tokens)) == (text, "length", text)
    expected = logits(model, output)[0, ids.shape[1] - 1 : -1].log_softmax(-1).amax(-1)
    assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    stop = text[10:17]
    pieces = [chunk.choices[0] for chunk in complete(client, ids[0].tolist(), stop=stop, stream=True)]
    assert "".join(x.text for x in pieces) == text[: text.index(stop)] and pieces[-1].finish_reason == "stop"
    several = complete(client, ["She", "The old man"], n=2)
    assert [x.index for x in several.choices] == [0, 1, 2, 3] and several.choices[3].text == text
    assert complete(client, "<|open|>", max_tokens=1).usage.prompt_tokens > 1


@pytest.mark.parametrize("seed", range(20))
def test_stop_strings_do_not_depend_on_the_split(seed):
    choices = random.Random(seed)
    text, *stops = ("".join(choices.choices("ab", k=size)) for size in (20, 3, 5))
    cuts, split, found = sorted(choices.sample(range(1, 20), 6)), StopStrings(stops), ""
    for start, end in zip([0, *cuts], [*cuts, 20], strict=True):
        found += "" if split.is_hit else split.feed(text[start:end], end == 20)
    assert found == StopStrings(stops).feed(text, True) and not any(stop in found for stop in stops)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [({}, [0.1, 0.5, 0.15, 0.25]), ({"top_p": 0.7}, [0, 2 / 3, 0, 1 / 3]), ({"top_k": 3, "top_p": 0.55}, [0, 1, 0, 0])],
)
def test_sampling_follows_the_distribution(settings, shares):
    sampler = Sampler(GenerationSettings(temperature=0.5, **settings), seed=0)
    scores = torch.tensor([0.1, 0.5, 0.15, 0.25]).log() / 2
    drawn = torch.tensor([sampler.sample(scores, []).token_id for _ in range(3000)])
    assert (drawn.bincount(minlength=4) / 3000).tolist() == pytest.approx(shares, abs=0.03)


@pytest.mark.slow
def test_32_streams_give_the_answers_that_they_get_alone(client):
    choices, sizes = random.Random(0), []
    words = ["the", "old", "garden", "was", "dark", "and", "she", "said", "nothing"]
    prompts = [" ".join(choices.choices(words, k=choices.choice([1, 9, 70]))) for _ in range(32)]

    def ask(index):
        options = {"temperature": 1, "seed": index} if index % 8 == 0 else {}
        chunks = complete(client, prompts[index], stream=True, **ENDLESS | options | {"max_tokens": 10 + index})
        return "".join(chunk.choices[0].text for chunk in chunks)

    def count(*_):
        wait_until(lambda: sizes or len(client.engine.running) + len(client.engine.waiting) == 32)
        sizes.append(len(client.engine.running))

    with client.engine.model.lm_head.register_forward_hook(count), ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ask, range(32)))
    client.engine.prefixes.clear()
    assert together == list(map(ask, range(32))) and max(sizes) == 32


def test_a_long_prompt_does_not_stall_a_reply_and_a_disconnect_frees_its_slot(client):
    engine, passes = client.engine, []
    with complete(client, "The", stream=True, **ENDLESS) as stream:
        next(stream)
        with engine.model.base_model.layers[0].register_forward_hook(lambda _, x, __: passes.append(x[0].shape[1])):
            complete(client, [5] * 640, max_tokens=1)
        (job,) = [job for job in engine.running if job.token_ids[0] != 5]
    wait_until(lambda: not engine.running)
    assert passes.count(65) == 10 and len(job.token_ids) < 1500
    with pytest.raises(openai.APITimeoutError):
        complete(client, "The", timeout=0.2, n=8, **ENDLESS)
    jobs = list(engine.running)
    wait_until(lambda: not engine.running)
    assert all(len(job.token_ids) < 1500 for job in jobs)


def test_a_failing_request_leaves_the_others_unharmed(client):
    options, model = ENDLESS | {"max_tokens": 300}, client.engine.model
    alone, poison = complete(client, "The", **options).choices[0].text, model.get_input_embeddings().weight[2400]

    def fail(_, inputs):
        if (inputs[0] == poison).all(-1).any():
            raise MemoryError("no room")

    with (
        model.base_model.layers[0].register_forward_pre_hook(fail),
        complete(client, "The", stream=True, **options) as stream,
    ):
        text = next(stream).choices[0].text
        with pytest.raises(openai.InternalServerError, match="no room"):
            complete(client, [5, 2400, 5])
        assert text + "".join(chunk.choices[0].text for chunk in stream) == alone


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "gpt"}, 404, "This server has 'demo'"),
        ({"audio": {}}, 400, "'audio' is not supported here. These are: model, stream"),
        ({"reasoning_effort": "medium"}, 400, "'none', 'low', 'high' or 'max'"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"store": True}, 400, "store"),
        ({"stop": [""]}, 400, "stop"),
        ({"stop": ["a"] * 17}, 400, "at most 16"),
        ({"messages": said("a") * 100_000}, 400, "context holds 2,000"),
        ({"messages": [{"role": "assistant", "reasoning_content": "a" * 10**7}]}, 400, "has over"),
        ({"tool_choice": TOOLS[0], "messages": [{"role": "system", "tools": TOOLS}]}, 400, "none in messages"),
        ({"logit_bias": {"99999": 1}}, 400, "0 to 2559"),
        ({"top_logprobs": 1}, 400, "needs logprobs"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}, "tools": TOOLS}, 400, "not in tools"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "robot", "content": ""}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "tool", "content": ""}]}, 400, "answers no call"),
        ({"messages": said([{"type": "file"}])}, 400, "'text', 'image_url'"),
        ({"messages": said([{"type": "image_url", "image_url": {"url": "data:;base64,"}}])}, 400, "no vision tower"),
        ({"messages": said("a b " * 2000)}, 400, "context holds 2,000"),
        ({"messages": said("a" * 10**7)}, 400, "context holds 2,000"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_what_cannot_be_honoured_is_refused(client, changes, status, message):
    reply = post(client, "chat/completions", {"messages": said("Hi")} | changes)
    assert reply.status_code == status and message in reply.json()["error"]["message"]
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


def test_bad_bodies_routes_and_callers(client):
    replies = [
        post(client, "completions", body) for body in (b"", b"{", b"[]", b"\xff", b"[" * 10**5, b" " * (33 << 20))
    ]
    replies += [
        post(client, "completions", {"prompt": "a"}, **x)
        for x in ({"content-type": "text/plain"}, {"host": "a.example"})
    ]
    replies += [post(client, "embeddings", {}), post(client, "models", {})]
    assert [x.status_code for x in replies if x.json()["error"]] == [400] * 5 + [413, 415, 403, 404, 405]
    assert (
        post(client, "completions", {"prompt": "\ud800 a", "seed": None, "stop": "", "max_tokens": 4.0}).status_code
        == 200
    )
    assert [model.id for model in client.models.list()] == [client.models.retrieve("demo").id] == ["demo"]


def test_choices_share_their_prompt_and_wait_when_memory_runs_short(client, monkeypatch):
    engine, passes, options = client.engine, [], ENDLESS | {"max_tokens": 9, "n": 3, "temperature": 1, "seed": 0}
    with engine.model.base_model.layers[0].register_forward_hook(lambda _, x, __: passes.append(x[0].shape[1])):
        roomy = complete(client, [6] * 100, **options)
    assert sum(passes) == 100 + 3 * 8
    monkeypatch.setattr(engine.model.base_model.runtime.host_memory, "fits", lambda lengths: sum(lengths) < 310)
    assert complete(client, [6] * 100, **options).choices == roomy.choices


def test_the_key_and_the_queue():
    with running("--max-batch", 1, "--max-queue", 1, key="secret") as client:
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.BadRequestError, match="up to 2 choices"):
            complete(client, "The", n=3)
        go = threading.Event()
        with client.engine.model.lm_head.register_forward_pre_hook(lambda *_: go.wait(60) and None):
            streams = [complete(client, "The", stream=True) for _ in range(2)]
            with pytest.raises(openai.InternalServerError, match="queue is full") as refusal:
                complete(client, "The")
            go.set()
        assert refusal.value.status_code == 503 and all(list(stream) for stream in streams)
        assert httpx.get(str(client.base_url.join("/health"))).json()["status"] == "ok"


def test_images_come_only_as_data(sighted, tmp_path):
    def asking(url):
        return said([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}])

    processor = KimiK3Processor.from_pretrained(sighted)
    pictures = [noise(70, 90), noise(70, 90, seed=1), noise(70, 90)]
    with running("--model", sighted, "--prompt-chunk", 7) as client:

        def ask(url):
            return client.chat.completions.create(
                model=sighted.name, messages=asking(url), temperature=0, max_tokens=6, n=2, logprobs=True
            )

        cached = []
        for picture in pictures:
            reply, inputs = ask(data_url(picture)), processor(messages=asking(picture))
            expected = logits(client.engine.model, inputs.pop("input_ids"), **inputs)[0, -1].log_softmax(0).max().item()
            assert [x.logprobs.reasoning_content[0]["logprob"] for x in reply.choices] == pytest.approx(
                [expected] * 2, abs=1e-4
            )
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
        assert cached[0] < cached[1] < cached[2]
        pictures[0].save(tmp_path / "a.png")
        faults = {str(tmp_path / "a.png"): "opens no file", f"{client.base_url}models": "opens no file"}
        for url, message in (
            faults | {"data:image/png;base64,AAAA": "damaged", "data:;base64,?": "not base64"}
        ).items():
            with pytest.raises(openai.BadRequestError, match=message):
                ask(url)


@pytest.mark.slow
def test_the_command_ends_cleanly_on_sigterm(capsys):
    assert main(["serve", "--host", "0.0.0.0"]) == 1 and "--api-key" in capsys.readouterr().err
    code = "import sys; from kimi_k3.cli.main import main; sys.exit(main(['serve', '--port', '0']))"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            stream = complete(openai.OpenAI(base_url=url, api_key="none"), "The", stream=True, n=8, **ENDLESS)
            next(stream)
            server.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert server.wait(30) == 0 and not server.stderr.read()
        finally:
            server.kill()
