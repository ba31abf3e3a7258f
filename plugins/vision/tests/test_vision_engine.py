"""Each family in this process: against transformers, and against itself under any schedule."""

import random
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from hookhost_vision import Vision, reader
from hookspecs import ConfigError, RequestError
from hookspecs.validation import convert
from host.frontend.conversation import Chat
from host.frontend.prompts import Prompts
from host.frontend.template import find_renderer
from host.frontend.tokenizer import Tokenizer
from host.runtime.validate import Validator
from host.worker import media
from support import Engine, random_prompt, request
from support.released import change_tensors
from support.vision import FAMILIES, IMAGE, data_url, for_transformers, noise, user

MAIN = ["idefics3", "gemma3", "gemma4", "qwen3_5"]
CHAT = [
    user("Compare ", noise(0), " with", noise(1, 40, 72)),
    {"role": "assistant", "content": "They differ."},
    user(noise(2, 64, 64), "And this?"),
]
VALIDATOR = Validator(272, 4096, takes_media=True, token_budget=64)


class Served(Engine):
    """With the API process's part of a chat."""

    def __init__(self, folder, template=None, **options):
        super().__init__(folder, **options)
        tokenizer = Tokenizer(folder)
        tokenizer.pretrained.chat_template = template or tokenizer.pretrained.chat_template
        self.frontend = SimpleNamespace(
            tokenizer=tokenizer,
            validator=VALIDATOR,
            prompts=Prompts(tokenizer, VALIDATOR, False),
            renderer=find_renderer(tokenizer, self.worker._plugins, self.worker.config),
            media_reader=("vision", Vision(Vision.Options()).host_media_reader(folder, tokenizer)),
        )

    def ask(self, messages, keep=None, **fields):
        prompt = convert({"messages": messages}, Chat).prompt(self.frontend, None, keep)
        fields = {"max_tokens": 8, "seed": 1, "logprobs": 5, "logit_bias": {IMAGE: -100}} | fields
        return replace(request(prompt.token_ids, **fields), media=prompt.media)


def bits(outputs):
    return [(one.token_ids, one.logprobs) for one in outputs]


def counting(monkeypatch, engine, fail=lambda: False):
    encoder, calls = engine.worker.embeddings._encoder, []

    def encode(data, real=encoder.encode):
        calls.append(data)
        return 1 / 0 if fail() else real(data)

    monkeypatch.setattr(encoder, "encode", encode)
    return calls


def worst_error(tiny, **options):
    engine = Served(tiny.folder, **options)
    asked = engine.ask(CHAT, prompt_logprobs=5)
    prompt, pixels = tiny.inputs(*for_transformers(CHAT))
    assert asked.prompt_token_ids == prompt
    _, outputs = engine.run(request(random_prompt(9, 0), max_tokens=20), asked)
    expected = tiny.logprobs(prompt + [one.token_ids[0] for one in outputs[:-1]], pixels)
    found = [*outputs[0].prompt_logprobs, *(one.logprobs[0] for one in outputs)]
    pairs = zip(expected, found, strict=True)
    return max(abs(float(row[id]) - value) for row, one in pairs for id, value in one.top)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers(tiny_vision, family):
    assert worst_error(tiny_vision(family)) < 1e-3


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"ops": "reference"}),
        ("qwen3_5", {"ops": "reference"}),
        ("gemma4", {"ops": "reference", "max_num_batched_tokens": 80}),
    ],
)
def test_so_do_the_reference_kernels(tiny_vision, family, options):
    assert worst_error(tiny_vision(family), **options) < 1e-3


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.slow_after(2)
def test_bits_are_the_same_batched_chunked_cached_and_preempted(tiny_vision, family):
    folder = tiny_vision(family).folder
    alone = Served(folder, enable_prefix_caching=False)
    asked = [alone.ask(CHAT), alone.ask([user(noise(3), "What?")], max_tokens=40)]
    asked += [request(random_prompt(50, 0), max_tokens=40, seed=1, logprobs=5), asked[0]]
    expected = [bits(alone.run(one)[0]) for one in asked]

    whole = max(1 if item.causal else item.length for one in asked for item in one.media)
    engine = Engine(folder, max_num_batched_tokens=max(whole, 23), threads=2)
    sizes = []
    engine.core.step_listeners.append(
        lambda step: sizes.append(step.decode_tokens + sum(step.prefill_tokens.values()))
    )
    assert [*map(bits, engine.run(*asked[::-1]))] == expected[::-1]
    assert max(sizes) <= max(whole, 23)
    [again] = engine.run(asked[0])
    assert bits(again) == expected[0]
    assert again[0].cached_tokens > len(asked[0].prompt_token_ids) - 33

    engine, dice = Engine(folder, max_num_batched_tokens=80, max_num_seqs=1), random.Random(0)
    engine.core.add(0, replace(asked[0], priority=1))
    outputs, preempted = [], 0
    while 0 in engine.core:
        undisturbed = engine.core.scheduler.running and engine.core.num_active == 1
        if undisturbed and preempted < 6 and dice.random() < 0.4:
            preempted += 1
            engine.core.add(preempted, request([5, 6], max_tokens=1))
        engine.core.step()
        outputs += filter(None, [engine.core.take_outputs().get(0)])
    assert preempted > 1
    assert bits(outputs) == expected[0]


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.slow_after(1)
def test_only_the_same_image_hits_the_cache(tiny_vision, family, monkeypatch):
    engine = Served(tiny_vision(family).folder)
    calls = counting(monkeypatch, engine)
    questions = (0, "x" * 70 + "Who?"), (0, "x" * 70 + "Why?"), (1, "x" * 70 + "Who?")
    first, second, other = (engine.ask([user(noise(n), text)]) for n, text in questions)
    assert first.prompt_token_ids == other.prompt_token_ids
    [one], [two], [three] = map(engine.run, [first, second, other])
    start = first.prompt_token_ids.index(IMAGE)
    assert two[0].cached_tokens > start + sum(item.length for item in first.media)
    assert three[0].cached_tokens <= start
    assert bits(three) != bits(one)
    [salted] = engine.run(replace(first, cache_salt="other"))
    assert (salted[0].cached_tokens, bits(salted)) == (0, bits(one))
    assert len(calls) == len(set(calls)) == 2 * len(first.media)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", MAIN)
def test_int8_rounds_the_tower_too(tiny_vision, family):
    engines = [Served(tiny_vision(family).folder, quantization=q) for q in (None, "int8")]
    item = engines[0].ask([user(noise(0))]).media[0]
    exact, rounded = (one.worker.embeddings._encoder.encode(item.data) for one in engines)
    assert 0 < (exact - rounded).norm() < 0.1 * exact.norm()


def test_a_step_encodes_one_tile_and_the_caches_are_bounded(tiny_vision, monkeypatch):
    monkeypatch.setattr(media, "CACHE_BYTES", 2 * 36 * 64 * 4)
    monkeypatch.setattr(reader, "CACHE_BYTES", 30_000)
    engine, steps = Served(tiny_vision("idefics3").folder), []
    calls = counting(monkeypatch, engine)
    engine.core.step_listeners.append(lambda step: steps.append((step.kind, len(calls))))
    engine.run(engine.ask([user(noise(0), noise(1))], max_tokens=1))
    assert steps == [("prefill", count) for count in range(1, 7)]
    assert len(engine.worker.embeddings._cache) == 2
    assert len(engine.frontend.media_reader[1]._cache) == 1


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
def test_a_failed_encoding_harms_nobody_else(tiny_vision, family, monkeypatch):
    folder, failures = tiny_vision(family).folder, [True]
    engine = Served(folder)
    asked = engine.ask([user(noise(0), "x" * 70)])
    [expected] = Engine(folder).run(asked)
    counting(monkeypatch, engine, lambda: failures and failures.pop())
    [error], outputs = engine.run(asked, asked)
    assert (error.status, "plugin vision failed in its media encoder" in str(error)) == (500, True)
    assert bits(outputs) == bits(expected)


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.slow_after(1)
def test_a_typed_placeholder_stays_text(tiny_vision, family):
    engine, typed = Served(tiny_vision(family).folder), "<begin><image><end>"
    asked = engine.ask([{"role": "system", "content": typed}, user(typed, noise(0), typed)])
    plain = engine.ask([user(noise(0))])
    assert asked.media == plain.media
    assert asked.prompt_token_ids.count(IMAGE) == plain.prompt_token_ids.count(IMAGE)
    decode = engine.frontend.tokenizer.decode
    assert decode([id for id in asked.prompt_token_ids if id != IMAGE]).count(typed) == 3
    assert engine.run(asked)[0][-1].finish_reason == "length"


def test_templates_that_read_only_strings_or_only_parts(tiny_vision):
    folder, chat = tiny_vision("idefics3").folder, [user("a", noise(0), "b"), user("c")]
    loop = "{% for m in messages %}BODY;{% endfor %}"
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    one, two = (Served(folder, loop.replace("BODY", body)) for body in ("{{ m.content }}", parts))
    assert one.ask(chat).prompt_token_ids == two.ask(chat).prompt_token_ids
    assert two.frontend.tokenizer.decode(two.ask(chat).prompt_token_ids).endswith("b;c;")
    with pytest.raises(RequestError, match=r"messages\[0\].content\[1\]: the chat template leaves"):
        Served(folder, loop.replace("BODY", "{{ m.content[:9] }}")).ask(chat)


def test_truncation_drops_whole_items(tiny_vision):
    engine = Served(tiny_vision("idefics3").folder)
    whole = engine.ask(CHAT)
    for keep in range(1, len(whole.prompt_token_ids) + 20, 13):
        cut = VALIDATOR.validate(engine.ask(CHAT, keep))
        length = len(cut.prompt_token_ids)
        assert min(keep, len(whole.prompt_token_ids)) - 36 < length <= keep
        assert cut.prompt_token_ids == whole.prompt_token_ids[-length:]
        assert list(cut.media) == whole.media[len(whole.media) - len(cut.media) :]


def test_media_that_do_not_fit_are_refused(tiny_vision):
    asked = Served(tiny_vision("gemma3").folder).ask([user(noise(0))])
    tokens, [item] = asked.prompt_token_ids, asked.media
    longer = {"prompt_token_ids": [IMAGE] * 65, "media": [replace(item, length=65)]}
    for changes, problem in [
        ({"prompt_token_ids": [*tokens, IMAGE]}, "do not match"),
        ({"prompt_token_ids": [IMAGE, 5, *[IMAGE] * 35]}, "do not match"),
        ({"media": [item, item]}, "do not match"),
        ({"media": [replace(item, columns=5)]}, "do not divide"),
        ({"media": [replace(item, stand_in=999)]}, "outside the vocabulary"),
        (longer, "--max-num-batched-tokens is 64"),
    ]:
        with pytest.raises(RequestError, match=problem):
            VALIDATOR.validate(replace(asked, **changes))


def test_a_checkpoint_without_its_tower_serves_the_same_text(tiny_vision, tmp_path, caplog):
    folder = tiny_vision("gemma3").folder
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    change_tensors(tmp_path, lambda all: {n: t for n, t in all.items() if "fc1" not in n})
    engines = Engine(folder), Engine(tmp_path), Engine(folder, ["vision"], max_images=0)
    assert "Serving only text" in caplog.text
    assert [bool(one.worker.embeddings) for one in engines] == [True, False, False]
    asked = request([*random_prompt(40, 0), IMAGE], max_tokens=4, seed=1, logprobs=5)
    first, *others = (bits(one.run(asked)[0]) for one in engines)
    assert others == [first, first]


def test_a_mistyped_setting_stops_the_start(tiny_vision):
    with pytest.raises(ConfigError, match="--mm-processor-kwargs: it has no setting sise"):
        Engine(tiny_vision("gemma3").folder, ["vision"], mm_processor_kwargs={"sise": 1})


def test_the_tower_is_part_of_the_fingerprint(tiny_vision, tmp_path):
    folder = tiny_vision("gemma3").folder
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert Engine(tmp_path).executor.fingerprint == Engine(folder).executor.fingerprint
    change_tensors(tmp_path, lambda all: {n: t + ("fc1" in n) for n, t in all.items()})
    assert Engine(tmp_path).executor.fingerprint != Engine(folder).executor.fingerprint


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.slow_after(1)
def test_pictures_of_any_shape_work(tiny_vision, family):
    engine = Served(tiny_vision(family).folder)
    for size in (1, 1), (3, 1), (2, 3), (150, 3), (1, 150):
        part = {"type": "image_url", "image_url": data_url(noise(0).resize(size))}
        assert engine.run(engine.ask([user(part)], max_tokens=1))[0][0].finish_reason == "length"
