"""Real text, photographs and speech, from packages. Each has a part to measure on, and another to calibrate on."""

import importlib.util
import os
import wave
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
import transformers

_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")
_SPEECH = Path(os.environ.get("ALSA_SOUNDS", "/usr/share/sounds/alsa"))


def tokens(name, batch, length, calibration=False):
    """Rows from one half of Python's language reference, and their mask. Each after the first ends in some padding."""
    words = " ".join(topics[topic] for topic in sorted(topics)).split()
    words, tokenizer = words[len(words) // 2 * calibration :], transformers.AutoTokenizer.from_pretrained(name)
    apart = len(words) // (1 if calibration else 2) // batch
    rows = [
        tokenizer(" ".join(words[i * apart :][:length]), truncation=True, max_length=length - i % (length // 4))
        for i in range(batch)
    ]
    padded = tokenizer.pad(rows, return_tensors="pt")
    return padded.input_ids, padded.attention_mask


def photographs(size):
    """Those that come with scikit-image, from -1 to 1. This needs that package and Pillow."""
    from PIL import Image, ImageOps

    if not (package := importlib.util.find_spec("skimage")):
        raise SystemExit("the photographs come with scikit-image; install it")
    files = (Path(package.origin).with_name("data") / name for name in _PHOTOGRAPHS)
    pixels = np.stack([ImageOps.fit(Image.open(file).convert("RGB"), (size, size)) for file in files])
    return (torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1).contiguous().split(1)


def crops(size, calibration=False):
    """Two photographs to measure on, or the three others: each whole, and its corners. Normalised as for ImageNet."""
    some = slice(2, None) if calibration else slice(2)
    mean, deviation = (torch.tensor(x)[:, None, None] for x in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    ends = slice(size), slice(-size, None)
    corners = [large[..., y, x] for large in photographs(size * 3 // 2)[some] for y in ends for x in ends]
    return [((image + 1) / 2 - mean) / deviation for image in (*photographs(size)[some], *corners)]


def speech(name, pattern):
    """Whisper's features of ALSA's spoken names of loudspeakers, which are repeated to fill its 30 seconds."""
    if not (files := sorted(_SPEECH.glob(pattern))):
        raise SystemExit(f"{_SPEECH} has no speech; install alsa-utils, or set ALSA_SOUNDS to the folder of its sounds")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sound = np.resize(torch.cat([_sound(file, extractor.sampling_rate) for file in files]), extractor.n_samples)
    return extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features


def _sound(file, rate):
    with wave.open(str(file)) as sound:
        values = torch.tensor(np.frombuffer(sound.readframes(sound.getnframes()), np.int16)) / 2**15
        return F.avg_pool1d(values[None], sound.getframerate() // rate)[0]
