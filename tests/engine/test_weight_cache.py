"""The weight cache in one process: hits, what makes a file stale or damaged, and eviction."""

import errno
import gc
import logging
import os
import shutil
import stat
from dataclasses import fields
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.test_families import CASES
from tests.support.checkpoints import edit_json, write_random
from tests.support.engines import LocalEngine, random_tokens
from tests.support.quantized import FORMATS, fp8_by_block, write_original, write_quantized
from warmturn.common import progress
from warmturn.common.errors import StartupError
from warmturn.engine.kernels import _native
from warmturn.engine.kernels.reference import ReferenceKernels
from warmturn.engine.layers.weights import Weights
from warmturn.engine.quantization.rounding import rounded
from warmturn.engine.weight_cache import cache, file
from warmturn.engine.weight_cache import folder as folders
from warmturn.engine.weight_cache.cache import WeightCache
from warmturn.engine.weight_cache.folder import CacheFolder, digest
from warmturn.engine.weight_cache.load_warnings import LoadWarnings

MIB = 1 << 20


@pytest.fixture
def home(tmp_path):
    return tmp_path / "weights"


@pytest.fixture
def start(home):
    return lambda model, **settings: LocalEngine(model, weight_cache_dir=str(home), **settings)


@pytest.fixture
def own_model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def answer(engine):
    """The tokens and exact logprobs of one request."""
    engine.events.clear()
    engine.run([random_tokens(20, seed=1)], temperature=0, max_tokens=4, logprobs=5)
    return repr(engine.events)


def uncached(model, **settings):
    return answer(LocalEngine(model, weight_cache_size=0, **settings))


def files(home):
    return {path.name: path.stat().st_ctime_ns for path in home.glob("*.weights")}


def mapped_bytes(home):
    gc.collect()
    return sum(m.rss for m in psutil.Process().memory_maps() if m.path.startswith(str(home)))


def refuse(*arguments, **keywords):
    raise AssertionError("the checkpoint was read again")


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss", "gemma4_text"])
def test_a_second_start_reads_no_matrix_and_answers_alike(
    tmp_path, home, start, monkeypatch, family
):
    settings = next(own for kind, own in CASES.values() if kind == family)
    model = write_random(tmp_path / "model", family, **settings)
    private = LocalEngine(model, weight_cache_size=0)
    assert answer(start(model)) == answer(private)
    for name in ("matrix", "identity"):
        monkeypatch.setattr(Weights, name, refuse)
    assert mapped_bytes(home) == 0
    again = start(model)
    assert mapped_bytes(home) >= again.engine.runner.model.weight_bytes  # before any step
    assert (answer(again), again.engine.format) == (answer(private), private.engine.format)
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.iterdir()} == {0o600}
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


@pytest.mark.parametrize("differs", [False, True])
def test_whether_a_tied_model_has_its_own_head_is_remembered(tmp_path, start, monkeypatch, differs):
    model = write_random(tmp_path / "model", tie_word_embeddings=True)
    tensors = load_file(model / "model.safetensors")
    head = tensors["model.embed_tokens.weight"] + differs
    save_file(tensors | {"lm_head.weight": head}, model / "model.safetensors")
    expected = uncached(model)
    start(model)
    monkeypatch.setattr(Weights, "matrix", refuse)
    assert answer(start(model)) == expected


@pytest.mark.parametrize(
    "name", ["gptq, zeros, activation order", "ModelOpt NVFP4, hf_quant_config.json"]
)
def test_a_quantized_checkpoint_is_mapped_as_it_was_packed(tmp_path, start, monkeypatch, name):
    twin = write_original(tmp_path / "twin", "moe")
    model = write_quantized(twin, tmp_path / "model", FORMATS[name])
    expected = uncached(model)
    start(model)
    monkeypatch.setattr(Weights, "matrix", refuse)
    assert answer(start(model)) == expected


def test_a_second_start_repeats_the_warnings_of_the_first(tmp_path, start, monkeypatch, caplog):
    twin = write_original(tmp_path / "twin", "moe")
    model = write_quantized(twin, tmp_path / "model", fp8_by_block(8, 8))
    start(model)
    monkeypatch.setattr(Weights, "matrix", refuse)
    start(model)
    assert caplog.text.count("no multiple of 16") == 2


def test_a_checkpoint_that_is_refused_is_not_cached(own_model, home, start):
    path = own_model / "model.safetensors"
    save_file(load_file(path) | {"model.extra": torch.ones(1)}, path)
    for _ in range(2):
        with pytest.raises(StartupError, match="does not use"):
            start(own_model)
        assert not list(home.iterdir())


def edit_in_place(model, monkeypatch):
    """It keeps the size, the inode and the modification time."""
    path = model / "model.safetensors"
    before, head = path.stat(), load_file(path)["lm_head.weight"].view(torch.uint8).numpy()
    with path.open("r+b") as opened:
        opened.seek(opened.read().index(head.tobytes()))
        opened.write(head[::-1].tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_config(model, monkeypatch):
    edit_json(model / "config.json", rms_norm_eps=0.1)


def add_quantization_file(model, monkeypatch):
    (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')


def edit_code(model, monkeypatch):
    engine = shutil.copytree(Path(cache.__file__).parents[1], model / "engine")
    with (engine / "layers/loader.py").open("a") as source:
        source.write("\n")
    monkeypatch.setattr(cache, "__file__", str(engine / "weight_cache/cache.py"))
    monkeypatch.setattr(cache, "_CODE_DIGEST", cache._code_digest())


@pytest.mark.parametrize("edit", [edit_in_place, edit_config, add_quantization_file, edit_code])
def test_stale_files_are_replaced(own_model, home, start, monkeypatch, edit):
    start(own_model)
    before = files(home)
    edit(own_model, monkeypatch)
    gc.collect()
    assert answer(start(own_model)) == uncached(own_model)
    assert len(files(home)) == len(before) == 3
    assert not files(home).keys() & before.keys()


def test_types_and_layouts_have_files_of_their_own(tiny_model, home, start, monkeypatch):
    flags = [{}, {"dtype": "float32"}, {"quantization": "int4"}, {"compute_dtype": "auto"}]
    for settings in flags:
        assert answer(start(tiny_model, **settings)) == uncached(tiny_model, **settings)
    before = files(home)
    for settings in flags:
        start(tiny_model, **settings)
    assert files(home) == before
    portable = [each for each in _native.instruction_sets() if each[0] == "portable"]
    monkeypatch.setattr(_native, "instruction_sets", lambda: portable)
    assert answer(start(tiny_model)) == uncached(tiny_model)


def test_a_later_shard_is_mapped_if_it_is_there_and_never_written(tiny_model, home, start):
    engine = start(tiny_model)
    expected, before, runner = answer(engine), files(home), engine.engine.runner
    whole, size = runner.expert_shards, mapped_bytes(home)
    runner.load_experts([(0, 2, 4), (1, 3)])
    assert (files(home), mapped_bytes(home) < size) == (before, True)
    runner.load_experts(whole)
    engine.restart()
    assert (answer(engine), mapped_bytes(home)) == (expected, size)


class Store:
    """A cache of parts that are one matrix each, of 1 MiB."""

    def __init__(self, home, limit=64 * MIB):
        self.folder, self.packed = CacheFolder(home, int(limit)), []
        self.folder.prepare()

    def load(self, part):
        def read():
            self.packed.append(part)
            return [self.weights(part)]

        pack = partial(ReferenceKernels(1).pack, count=1)
        matrix = self.source().load(part, 1, lambda packer: packer.matrix(read, pack))
        assert matrix.data[0].equal(self.weights(part))
        return matrix

    def source(self):
        return WeightCache(self.folder, LoadWarnings("model"), digest("model"), "layout", "files")

    def weights(self, part):
        return torch.randn(512, 512, generator=torch.Generator().manual_seed(ord(part)))

    def path(self, part):
        (path,) = self.folder.path.glob(f"*-{digest(part, 'layout')}-*.weights")
        return path

    def held(self):
        names = " ".join(files(self.folder.path))
        return "".join(part for part in "abcd" if digest(part, "layout") in names)


def flip(path, offset):
    before = path.stat()
    with path.open("r+b") as opened:
        opened.seek(offset % before.st_size)
        byte = opened.read(1)[0]
        opened.seek(-1, os.SEEK_CUR)
        opened.write(bytes([byte ^ 4]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def link(path, other):
    path.rename(path.with_name("elsewhere"))
    path.symlink_to("elsewhere")


def pipe(path, other):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "checksum does not match": lambda path, other: flip(path, MIB // 2),
    "not a weight cache file": lambda path, other: path.write_bytes(os.urandom(MIB)),
    "version 5, not 1": lambda path, other: flip(path, 8),
    "index has changed": lambda path, other: flip(path, -60),
    "or its index": lambda path, other: flip(path, -34),  # its offset
    "cut short, or": lambda path, other: os.truncate(path, MIB // 2),
    "cut short": lambda path, other: os.truncate(path, 0),
    "holds other weights": lambda path, other: shutil.copyfile(other, path),
    "not a file of this user's": link,
    "not a file": pipe,
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_damage_is_noticed_and_the_file_rebuilt(home, caplog, problem):
    store = Store(home)
    store.load("a"), store.load("b")
    DAMAGE[problem](store.path("a"), store.path("b"))
    store.load("a"), store.load("a")
    assert store.packed == [*"aba"]
    (warning,) = caplog.messages
    assert problem in warning


def test_a_file_in_use_is_verified_again_only_if_it_was_touched(home, caplog):
    caplog.set_level(logging.DEBUG, "warmturn")
    store = Store(home)
    in_use = store.load("a")
    assert caplog.text.count("verified it") == 1
    store.load("a")
    assert caplog.text.count("verified it") == 1
    flip(store.path("a"), 100)  # in the header's padding
    store.load("a")
    assert store.packed == [*"aa"]
    assert in_use.data[0].equal(store.weights("a"))  # its own file was unlinked, not rewritten
    store.load("a")
    assert caplog.text.count("verified it") == 3


@pytest.mark.parametrize("rounding", ["int8", "int4", "fp8"])
def test_every_field_of_a_quantized_matrix_is_kept(home, monkeypatch, rounding):
    monkeypatch.setattr(file, "_RUN_BYTES", 8192)  # so that tensors cross runs
    kernels, bias = ReferenceKernels(1), torch.randn(3, 70)
    weights = [rounded(each, rounding, kernels.device) for each in torch.randn(3, 70, 200)]

    def pack(weights):
        return kernels.pack(weights, 3, gated=True, bias=bias, activation="gelu_tanh")

    source = Store(home).source()
    mapped = source.load("a", 1, lambda packer: packer.matrix(lambda: weights, pack))
    assert mapped_bytes(home) >= mapped.nbytes
    for field in fields(mapped):
        ours, theirs = getattr(mapped, field.name), getattr(pack(weights), field.name)
        assert type(ours) is type(theirs)
        if torch.is_tensor(ours):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        else:
            assert ours == theirs


def test_eviction_takes_the_least_recently_used_and_spares_those_in_use(home, caplog):
    store = Store(home, 2.5 * MIB)
    (stranger := home / "notes.weights").write_bytes(bytes(4 * MIB))
    for part in "abac":
        store.load(part)
    assert store.held() == "ac"
    in_use = [store.load("a")]
    store.load("c")
    in_use.append(store.load("d"))
    assert (store.held(), caplog.text) == ("ad", "")

    store.load("b")
    assert store.held() == "ad"
    assert "beside 2 MiB in use is more than the 2 MiB that --weight-cache-size" in caplog.text
    in_use.clear()
    gc.collect()
    Store(home, 1.5 * MIB).load("a")
    assert (store.held(), len([*home.iterdir()]), stranger.exists()) == ("a", 3, True)


def test_a_holder_of_the_lock_that_has_stopped_is_not_waited_for(home, monkeypatch, caplog):
    monkeypatch.setattr(folders, "_STUCK_SECONDS", 0.1)
    store = Store(home)
    store.load("a")
    (entry,) = store.folder.entries()
    with store.folder.locked(entry.name, wait=False):
        store.load("a")
    assert store.packed == [*"aa"]
    assert "has stopped" in caplog.text


def fill_the_disk(home, monkeypatch):
    def write(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(file.WeightFileWriter, "_write", write)


def leave_no_space(home, monkeypatch):
    usage = shutil.disk_usage(home.parent)._replace(free=MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


@pytest.mark.parametrize(
    ("cause", "prepare", "settings"),
    [
        ("No space left", fill_the_disk, {}),
        ("that its disk has", leave_no_space, {}),
        ("File exists", lambda home, monkeypatch: home.touch(), {}),
        ("--weight-cache-size allows", lambda *_: None, {"weight_cache_size": 1e-4}),
    ],
)
def test_an_unusable_cache_is_one_warning(
    tiny_model, home, start, monkeypatch, caplog, cause, prepare, settings
):
    prepare(home, monkeypatch)
    assert answer(start(tiny_model, **settings)) == uncached(tiny_model)
    (warning,) = caplog.messages
    assert cause in warning
    assert not list(home.glob("*"))


def test_files_that_are_there_are_used_on_a_full_disk(tiny_model, home, start, monkeypatch, caplog):
    expected, before = answer(start(tiny_model)), files(home)
    leave_no_space(home, monkeypatch)
    engine = start(tiny_model)
    assert (answer(engine), caplog.messages) == (expected, [])
    assert files(home) == before


def test_a_checkpoint_that_cannot_be_read_is_not_blamed_on_the_cache(
    tiny_model, start, monkeypatch, caplog
):
    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(StartupError, match=r"model\.safetensors: Input/output error"):
        start(tiny_model)
    assert caplog.messages == []


def test_loading_logs_its_progress(tiny_model, start, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0)
    caplog.set_level(logging.INFO, "warmturn")
    start(tiny_model), start(tiny_model, weight_cache_size=0)
    for task in ("packing the dense weights", "packing experts 0-4", "loading experts 0-4"):
        percents = [int(m.split()[-1][:-1]) for m in caplog.messages if m.startswith(task)]
        assert percents == sorted(percents)
        assert percents[0] < 50 < percents[-2] < percents[-1] == 100
    assert "reading experts 0-4 from the weight cache: 100% of" in caplog.text
