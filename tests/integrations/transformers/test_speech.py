"""Models of sound that are several graphs: codecs, transducers, and language models that listen."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

import fx2onnx
from fx2onnx.integrations.transformers.examples.inputs import noise, takes
from fx2onnx.integrations.transformers.generation import empty_past
from tests.integrations.transformers.tiny import run_file, tiny_if_known

pytestmark = pytest.mark.usefixtures("in_a_folder")

close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)

EXTRACTORS = {
    "dac": ("DacFeatureExtractor", {"sampling_rate": 800, "hop_length": 8}),
    "encodec": ("EncodecFeatureExtractor", {"sampling_rate": 800}),
    "parakeet_rnnt": ("ParakeetFeatureExtractor", {}),
    "voxtral": ("WhisperFeatureExtractor", {"feature_size": 8, "chunk_length": 1}),
    "qwen3_asr": ("Qwen3ASRFeatureExtractor", {"feature_size": 16, "chunk_length": 3}),
}


def saved(kind, head):
    model = tiny_if_known(kind, head)
    for name, table in model.named_buffers():
        if name.endswith("codebook.embed"):  # they start as zeros
            table.normal_(std=0.1)
    if head == "RNNT":  # or the encoder drowns the decoder, and one token is all that it says
        model.encoder_projector.weight.data *= 0.02
        for weight in model.decoder.parameters():
            weight.data.normal_()
        model.decoder.decoder_projector.bias.data.zero_()
        model.joint.head.weight.data.copy_(torch.eye(9, 8).roll(1, 1) - 0.1)
    model.save_pretrained("source")
    name, settings = EXTRACTORS[kind]
    (extractor := getattr(transformers, name)(**settings)).save_pretrained("source")
    return model, extractor


def heard(extractor, *lengths, **settings):
    sounds = [0.1 * noise(length).numpy() for length in lengths]
    return dict(extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="pt", **settings))


@pytest.mark.parametrize("kind", ["dac", "encodec"])
@pytest.mark.sampled("dac")
@torch.no_grad()
def test_a_codec_is_an_encoder_and_a_decoder(kind):
    model, _ = saved(kind, None)
    fx2onnx.export_pretrained("source", "out", verify=False)
    sounds = noise(3, 1, 104)
    codes, expected = run_file("out/encoder_model.onnx", input_values=sounds), model(sounds)
    assert torch.equal(codes["audio_codes"], expected.audio_codes)
    decoded = run_file("out/decoder_model.onnx", **codes)["audio_values"]
    close(decoded[..., :104], expected.audio_values)


@torch.no_grad()
def test_a_transducers_graphs_decode_as_generate_does():
    model, extractor = saved("parakeet_rnnt", "RNNT")
    fx2onnx.export_pretrained("source", "out", verify=False)
    sound, blank = heard(extractor, 7000), model.config.blank_token_id
    sound["attention_mask"] = sound["attention_mask"].long()
    frames, is_valid = run_file("out/encoder_model.onnx", **sound).values()

    def predict(token, hidden, cell):
        step = {"input_ids": [[token]], "past_hidden": hidden, "past_cell": cell}
        return run_file("out/decoder_model.onnx", **step).values()

    tokens, zeros = [], torch.zeros(model.config.num_decoder_layers, 1, model.config.decoder_hidden_size)
    predicted, *state = predict(blank, zeros, zeros)
    for frame in frames[is_valid.bool()]:
        for _ in range(model.config.max_symbols_per_step):
            pair = {"encoder_hidden_states": frame[None], "decoder_hidden_states": predicted}
            if (token := int(run_file("out/joint_model.onnx", **pair)["logits"].argmax())) == blank:
                break
            tokens.append(token)
            predicted, *state = predict(token, *state)
    made = model.generate(**sound, decoder_start_token_id=blank, max_new_tokens=200).sequences[0].tolist()
    assert len(set(tokens)) > 1
    assert tokens == [token for token in made if token != blank]


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        ("voxtral", [(9000, 16_000, 500)]),
        # Its encoder attends within windows of two seconds, of which each sound has its own number.
        pytest.param("qwen3_asr", [(9000,), (83_000, 20_000, 32_000)], marks=pytest.mark.exhaustive),
    ],
)
@torch.no_grad()
def test_a_language_model_that_listens_is_three_graphs(kind, calls):
    model, extractor = saved(kind, "Seq2SeqLM")
    programs = fx2onnx.export_pretrained("source", "out", verify=False)
    past = empty_past(programs["decoder_model_merged.onnx"], 1)
    for lengths in calls:
        if takes(model.forward, "input_features_mask"):
            sounds = heard(extractor, *lengths, padding=True, return_attention_mask=True)
            sounds["input_features_mask"] = sounds.pop("attention_mask").long()
        else:
            sounds = heard(extractor, *lengths)
        features = run_file("out/audio_encoder.onnx", **sounds)["audio_features"]
        ids = torch.tensor([[5, 9, *[48] * len(features), 7]])
        call = run_file("out/embed_tokens.onnx", input_ids=ids)
        call["inputs_embeds"][ids == 48] = features
        call |= {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(ids.shape[1])[None]}
        logits = run_file("out/decoder_model_merged.onnx", **call, **past)["logits"]
        close(logits, model(input_ids=ids, **sounds).logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "head", "encoder"),
    [("voxtral", "Seq2SeqLM", "audio_encoder.onnx"), ("parakeet_rnnt", "RNNT", "encoder_model.onnx")],
)
def test_sounds_calibrate_the_graphs_that_can_take_them(kind, head, encoder):
    saved(kind, head)
    sounds = [np.random.default_rng(n).normal(0, 0.1, 9000).astype("f") for n in range(3)]
    programs = fx2onnx.export_pretrained("source", "out", quantize="int8", calibration=sounds, verify=False)
    assert "held-out" in str(programs[encoder].quantization)
