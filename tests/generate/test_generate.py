"""Language models against transformers' recorded logits, and GGUF's formats against the gguf package."""

import json

import gguf
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.gguf_writing import write_gguf
from dunnock import DunnockError, generate
from dunnock.backends.cpu.backend import CpuBackend
from dunnock.generate import matrices
from dunnock.generate.sampling import Sampler
from dunnock.generate.text import Detokenizer
from tests.generate.models import CONTEXT, PLACES, RECORDED, SCRIPTS, TOKENS, VARIANTS, VOCABULARY, write_folder
from tests.onnx_import.models import from_text
from tests.test_cli import invoke

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model")


def error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def logits_of(model):
    return np.array([model.feed(TOKENS[old + 1 : new + 1]) for old, new in zip([-1, *PLACES], PLACES)])


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_gives_transformers_logits(variant, tmp_path):
    model, expected = generate.load(write_folder(tmp_path, variant), threads=2), np.load(RECORDED)[variant]
    assert error(logits_of(model), expected) < 1e-4
    model.reset()
    assert error(model.feed(TOKENS), expected[-1]) < 1e-4  # In two chunks, over a cache that is not empty.


@pytest.mark.parametrize("variant", ["llama", "linear", "qwen2", "qwen3"])
def test_so_does_its_gguf_file(variant, tmp_path):
    settings = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0} if variant == "linear" else {}
    path = write_gguf(write_folder(tmp_path, variant), tmp_path / "m.gguf", **settings)
    assert error(logits_of(generate.load(path)), np.load(RECORDED)[variant]) < 1e-4


@pytest.mark.parametrize("kind", matrices.BLOCK_FORMATS)
def test_block_formats_hold_the_numbers_that_gguf_reads(kind):
    type = gguf.GGMLQuantizationType[kind]
    # With these two bits clear, any pair of bytes is a finite half. The second set of rows has them in the levels.
    for mask in (0xFB, 0xBF):
        rows = np.random.default_rng(0).integers(0, 256, (5, 3 * gguf.GGML_QUANT_SIZES[type][1]), np.uint8) & mask
        np.testing.assert_allclose(
            matrices.expanded(matrices.from_gguf(kind, rows)), gguf.dequantize(rows, type), rtol=1e-6
        )


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_a_quantised_file_is_near_its_own_weights_in_float(kind, folder, tmp_path):
    """What remains is the rounding of activations to 8 bits."""
    model, type = generate.load(write_gguf(folder, tmp_path / "m.gguf", kind)), gguf.GGMLQuantizationType[kind]
    weights = load_file(folder / "model.safetensors")
    rounded = {name: gguf.dequantize(gguf.quantize(x, type), type) for name, x in weights.items() if x.ndim == 2}
    save_file(weights | rounded, folder / "model.safetensors")
    assert error(logits_of(model), logits_of(generate.load(folder))) < (5e-2 if "Q" in kind else 1e-4)


def test_quantising_on_loading_shrinks_the_model_and_is_cached(folder, monkeypatch):
    whole, byte, nibble = (generate.load(folder, weights=each) for each in (None, "int8", "int4"))
    assert whole.memory.weights > 3 * byte.memory.weights > 4.5 * nibble.memory.weights
    assert error(logits_of(byte), np.load(RECORDED)["llama"]) < 8e-2
    monkeypatch.setattr(CpuBackend, "compile", None)
    np.testing.assert_array_equal(logits_of(generate.load(folder, weights="int4")), logits_of(nibble))


def test_int4_errs_less_than_q4_0():
    weights, type = np.random.default_rng(0).standard_t(5, (64, 256)).astype(np.float32), gguf.GGMLQuantizationType.Q4_0
    ours, theirs = (
        matrices.expanded(matrices.quantized(weights, 4)),
        gguf.dequantize(gguf.quantize(weights, type), type),
    )
    assert np.linalg.norm(ours - weights) < np.linalg.norm(theirs - weights)


def test_changed_weights_are_never_answered_from_the_cache(folder):
    before, weights = generate.load(folder).feed([5]), load_file(folder / "model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["lm_head.weight"]}, folder / "model.safetensors")
    np.testing.assert_array_equal(generate.load(folder).feed([5]), -before)


def test_a_genai_folder_is_fed_its_own_cache(folder):
    """Its logits are a sum over all the tokens in its cache."""
    model = from_text(f"""(int64[1,n] input_ids,
        float[1,1,p,{VOCABULARY}] past_key0, float[1,1,p,{VOCABULARY}] past_value0)
        => (float[1,1,{VOCABULARY}] logits, float[1,1,t,{VOCABULARY}] key0, float[1,1,t,{VOCABULARY}] value0) {{
        one = Constant<value_ints=[1]>() two = Constant<value_ints=[2]>()
        rows = Gather(table, input_ids) new = Unsqueeze(rows, one) less = Neg(new)
        key0 = Concat<axis=2>(past_key0, new) value0 = Concat<axis=2>(past_value0, less)
        both = Sub(key0, value0) logits = ReduceSum<keepdims=0>(both, two) }}""")
    table = np.random.default_rng(0).standard_normal((VOCABULARY, VOCABULARY), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, folder / "model.onnx")
    decoder = {"filename": "model.onnx", "num_hidden_layers": 1, "num_key_value_heads": 1, "head_size": VOCABULARY}
    decoder["inputs"] = {"past_key_names": "past_key%d", "past_value_names": "past_value%d"}
    decoder["outputs"] = {"logits": "logits", "present_key_names": "key%d", "present_value_names": "value%d"}
    settings = {"type": "llama", "context_length": CONTEXT, "vocab_size": VOCABULARY, "decoder": decoder}
    (folder / "genai_config.json").write_text(json.dumps({"model": settings}))
    loaded = generate.load(folder)
    assert error(logits_of(loaded), 2 * table[TOKENS].cumsum(0)[PLACES]) < 1e-5
    list(stream := loaded.stream(CHAT, max_tokens=1))
    assert stream.tokens == [table[loaded.encode(CHAT)].sum(0).argmax()]


def test_a_gguf_files_tokenizer_is_its_models(folder, tmp_path):
    model, expected = (
        generate.load(write_gguf(folder, tmp_path / "m.gguf")),
        Tokenizer.from_file(str(folder / "tokenizer.json")).compile(),
    )
    assert model.encode(SCRIPTS) == expected.encode(SCRIPTS).ids
    assert model.decode(model.encode(SCRIPTS)) == SCRIPTS.replace("<|end|>", "")
    assert model.encode(CHAT) == expected.encode("user: Hello<|end|>assistant: ").ids


def test_streaming_never_splits_a_character(folder):
    model, text = generate.load(folder), "Ψυχή 鳥 🦉 done"
    detokenizer = Detokenizer(model._text, model.encode("so "))
    pieces = [detokenizer.add(token) for token in model.encode(text)]
    assert "".join(pieces) == text and "" in pieces


def test_a_stream_is_greedy_says_why_it_ended_and_reuses_the_cache(folder):
    model = generate.load(folder)
    stream = model.stream(CHAT, max_tokens=9)
    list(stream)
    assert (stream.ending, len(stream.tokens), stream.prompt_tokens) == ("max_tokens", 9, len(model.encode(CHAT)))
    list(again := model.stream([*CHAT, {"role": "user", "content": "more"}], max_tokens=4))
    assert again.prompt_tokens == len(model.encode("user: more<|end|>assistant: "))
    model.reset()
    assert [
        model.feed(tokens).argmax() for tokens in (model.encode(CHAT), *([x] for x in stream.tokens[:-1]))
    ] == stream.tokens
    list(fresh := generate.load(folder).stream([*CHAT, {"role": "user", "content": "more"}], max_tokens=4))
    assert fresh.tokens == again.tokens
    list(cut := generate.load(folder, context=len(model.encode(CHAT)) + 3).stream(CHAT, max_tokens=9))
    assert (cut.ending, cut.tokens) == ("context", stream.tokens[:3])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, stream.tokens[2]]}))
    list(stopped := generate.load(folder).stream(CHAT))
    assert (stopped.ending, stopped.tokens) == ("stop", stream.tokens[: stream.tokens.index(stream.tokens[2])])


def test_streams_that_take_turns_do_not_disturb_each_other(folder):
    model = generate.load(folder)
    alone = ["".join(model.stream(text, max_tokens=12)) for text in ("Hello", "tabs")]
    first, second = (model.stream(text, max_tokens=12) for text in ("Hello", "tabs"))
    pieces = [(next(first, ""), next(second, "")) for _ in range(13)]
    assert ["".join(each) for each in zip(*pieces)] == alone


@pytest.mark.parametrize(
    "options, chances",
    [
        ((1, None, 1), [0.1, 0.4, 0.3, 0.2]),
        ((0.5, None, 1), [1 / 30, 16 / 30, 9 / 30, 4 / 30]),
        ((1, 2, 1), [0, 4 / 7, 3 / 7, 0]),
        ((1, None, 0.75), [0, 4 / 9, 3 / 9, 2 / 9]),
        ((1, 3, 0.4), [0, 1, 0, 0]),
    ],
)
def test_sampling_draws_by_the_right_chances_and_its_seed(options, chances):
    logits = np.log(np.float32([0.1, 0.4, 0.3, 0.2]))
    first, second = ([sampler(logits) for _ in range(3000)] for sampler in (Sampler(*options, 7), Sampler(*options, 7)))
    assert first == second and (np.bincount(first, minlength=4) > 0).tolist() == [x > 0 for x in chances]
    np.testing.assert_allclose(np.bincount(first, minlength=4) / len(first), chances, atol=0.03)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"model_type": "mistral"}, "architecture 'mistral'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope scaling 'yarn'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"use_sliding_window": True}, "sliding window"),
        ({"num_hidden_layers": 1}, "weight 'blk.1"),
        ({"num_hidden_layers": 3}, "lacks the weight 'blk.2"),
        ({"num_attention_heads": None}, "lack 'num_attention_heads'"),
        ({"num_key_value_heads": 4}, "shape"),
    ],
)
def test_a_relative_is_refused_by_name(changes, cause, tmp_path):
    with pytest.raises(DunnockError, match=cause):
        generate.load(write_folder(tmp_path, **changes))


@pytest.mark.parametrize(
    "options, cause",
    [({"kind": "MXFP4"}, "format 'MXFP4'"), ({"pre": "novel"}, "'novel'"), ({"rope.scaling.type": "yarn"}, "'yarn'")],
)
def test_a_gguf_file_with_something_unknown_is_refused(options, cause, folder, tmp_path):
    with pytest.raises(DunnockError, match=cause):
        generate.load(write_gguf(folder, tmp_path / "m.gguf", **options))


@pytest.mark.parametrize("share", [0, 0.0001, 0.005, 0.5, 0.9999])
@pytest.mark.parametrize("name", ["m.gguf", "model.safetensors"])
def test_a_truncated_file_is_refused(name, share, folder):
    write_gguf(folder, folder / "m.gguf")
    (path := folder / name).write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DunnockError, match=r"truncated|no GGUF"):
        generate.load(path if name == "m.gguf" else folder)


def test_bad_tokens_and_long_prompts_are_refused_and_change_nothing(folder):
    model = generate.load(folder)
    model.feed(TOKENS[:1])
    for tokens in ([VOCABULARY], [-1], [1.0], [], [[1]], "text", [1] * CONTEXT):
        with pytest.raises(DunnockError):
            model.feed(tokens)
    for prompt, cause in (("1" * CONTEXT, "context holds 300"), ("", "empty"), ([], "neither"), ("\udc80", "UTF-8")):
        with pytest.raises(DunnockError, match=cause):
            model.stream(prompt)
    assert error(model.feed(TOKENS[1:2]), np.load(RECORDED)["llama"][1]) < 1e-4
    with pytest.raises(DunnockError, match="trained for 300"):
        generate.load(folder, context=301)


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ raise_exception('no') }}"]
)
def test_a_template_runs_in_a_sandbox(template, folder):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(DunnockError, match="chat template failed"):
        generate.load(folder).stream(CHAT)


def test_the_command_answers_and_says_where_it_stopped(folder):
    expected = "".join(generate.load(folder).stream(CHAT, max_tokens=6))
    report = json.loads(invoke(f"generate {folder} Hello --max-tokens 6 --json").stdout)
    assert (report["text"], report["ending"], report["tokens"]) == (expected, "max_tokens", 6)
    told = invoke(f"generate {folder} Hello --max-tokens 6").stderr
    assert "cut short at --max-tokens" in told and "a second" in told and "Memory" in told


@pytest.mark.slow
def test_a_real_model_answers_a_question():
    model = generate.load("hf://HuggingFaceTB/SmolLM2-135M-Instruct", weights="int4")
    stream = model.stream([{"role": "user", "content": "What is the capital of France?"}], max_tokens=60)
    assert "Paris" in "".join(stream)
