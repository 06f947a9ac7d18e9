"""Four packages that import onnxruntime, used as their own documentation shows. Nothing here knows of Tensmith."""

import sysconfig
from pathlib import Path

import numpy as np

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = (
    "The harbour was quiet when the first boats came home.",
    "Please bring seven yellow lemons and a loaf of bread.",
    "A compiler turns a description of the work into the work itself.",
    "Nobody expected the river to freeze so early this year.",
)


def magika(folder: Path):
    from magika import Magika

    model = Magika()
    library = Path(sysconfig.get_path("stdlib"))
    paths = sorted(p for p in library.glob("[a-r]*/*.*") if p.is_file() and p.stat().st_size > 1000)
    files = [path.read_bytes() for path in paths[:: len(paths) // 50][:50]]
    model.identify_bytes(files[0])

    def work(number, watch):
        with watch:
            results = [model.identify_bytes(content) for content in files]
        scores = np.array([result.score for result in results], np.float32)
        return {"labels": np.array([str(result.output.label) for result in results]), "scores": scores}

    return work


def page(rng: np.random.Generator) -> np.ndarray:
    """Lines of text on a page of a random size."""
    from PIL import Image, ImageDraw, ImageFont

    width, height = int(rng.integers(700, 1000)), int(rng.integers(500, 800))
    image = Image.new("RGB", (width, height), "white")
    for top in range(20, height - 60, 80):
        words = " ".join(rng.choice(SENTENCES).split()[: rng.integers(2, 8)])
        font = ImageFont.load_default(int(rng.integers(20, 30)))
        ImageDraw.Draw(image).text((int(rng.integers(10, 60)), top), words, fill="black", font=font)
    return np.asarray(image)


def rapidocr(folder: Path):
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})
    engine(page(np.random.default_rng(1000)))

    def work(number, watch):
        image = page(np.random.default_rng(number))
        with watch:
            result = engine(image)
        return {"text": np.array(result.txts), "boxes": result.boxes, "scores": np.array(result.scores, np.float32)}

    return work


def silero_vad(folder: Path):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    speech = torch.from_numpy(np.load(folder / "speech.npy"))
    recordings = {16000: speech, 8000: speech[::2].contiguous()}  # The model branches on the rate.
    for rate, audio in recordings.items():
        model.audio_forward(audio[:rate], rate)

    def work(number, watch):
        answers = {}
        for rate, audio in recordings.items():
            with watch:
                spans = get_speech_timestamps(audio, model, sampling_rate=rate)
                probabilities = model.audio_forward(audio, rate)
            assert len(spans) >= len(SENTENCES), "it missed a sentence"
            answers[f"spans at {rate}"] = np.array([(span["start"], span["end"]) for span in spans])
            answers[f"probabilities at {rate}"] = probabilities.numpy()
        return answers

    return work


def load_voice():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")))


def spoken(voice, text: str, noise: bool) -> np.ndarray:
    from piper import SynthesisConfig

    config = None if noise else SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, config)])


def piper(folder: Path):
    voice = load_voice()
    # With its usual noise no two runs agree, so that is only checked to be sound of a likely length.
    noisy, plain = (spoken(voice, "Good morning to you all.", noise) for noise in (True, False))
    assert 0.6 < len(noisy) / len(plain) < 1.6 and 0.5 < noisy.std() / plain.std() < 2

    def work(number, watch):
        with watch:
            return {sentence: spoken(voice, sentence, noise=False) for sentence in SENTENCES}

    return work


def record_speech(path: Path) -> None:
    """The sentences at 16 kHz, with a second of faint noise around each."""
    voice, rng = load_voice(), np.random.default_rng(0)
    parts = [np.zeros(16000)]
    for sentence in SENTENCES:
        audio = spoken(voice, sentence, noise=False)
        times = np.arange(0, len(audio), voice.config.sample_rate / 16000)
        parts += [np.interp(times, np.arange(len(audio)), audio), np.zeros(16000)]
    speech = np.concatenate(parts)
    np.save(path, (0.5 * speech + rng.normal(0, 1e-3, len(speech))).astype(np.float32))
