"""Image directories: layouts, file formats, bit depths and metadata."""

import pickle
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sgdlab
from sgdlab.api.subsampling import DataJob
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.data import pixels as pixels_module
from sgdlab.data.image_directory import list_images
from sgdlab.data.pixels import read_images
from sgdlab.data.splits import group_duplicates
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.utils.errors import StudyError
from tests.image_support import create_irregular_directory, write_image


def prepare_data(directory):
    args = {"source": "folder", "folder": str(directory), "size": 8, "depth": 8}
    spec = ProblemSpec(path=BUILT_IN_PROBLEMS["resnet"], args=args)
    return DataJob(problem=spec, seed=0).prepare()


def test_mixed_formats_are_read_and_ignored_files_are_skipped(tmp_path):
    data = prepare_data(create_irregular_directory(tmp_path))
    assert pickle.loads(data.attributes)["classes"] == 2
    assert data.sizes == {
        "train": 17,
        "validation": 2,
        "test": 5,
    }
    for images, labels in data.splits.values():
        assert images.shape[1:] == (8, 8, 3)
        np.testing.assert_allclose(
            images[:, 4, 4], np.array([(10, 10, 10), (200, 30, 30)])[labels], atol=6
        )


def test_split_directories_share_their_labels(tmp_path):
    for index in range(3):
        write_image(tmp_path / "Train" / "apple" / f"{index}.png", (index,) * 3)
        write_image(tmp_path / "Train" / "crème" / f"{index}.png", (5 + index,) * 3)
    write_image(tmp_path / "test" / unicodedata.normalize("NFD", "crème") / "0.png", (9, 9, 9))
    images, labels = prepare_data(tmp_path).splits["test"]
    assert (images.shape, images.max(), labels.tolist()) == ((1, 8, 8, 1), 9, [1])


def test_load_images_reads_a_directory(tmp_path):
    rng = np.random.default_rng(0)
    splits = sgdlab.load_images(
        str(create_irregular_directory(tmp_path)), rng, size=8, validation_share=0.2
    )
    assert [len(splits[name][0]) for name in ("train", "validation", "test")] == [15, 4, 5]
    for images, labels in splits.values():
        colors = np.array([(10, 10, 10), (200, 30, 30)])[labels] / 255
        np.testing.assert_allclose(images[:, :, 4, 4], colors, atol=0.03)
    with pytest.raises(StudyError, match=r"mnsit is neither a directory nor .*did you mean mnist"):
        sgdlab.load_images("mnsit", rng)


def test_a_class_may_be_called_train(tmp_path):
    for name in ("bus", "train"):
        write_image(tmp_path / name / "0.png")
    assert list_images(tmp_path)[1:] == ([0, 1], (2, 0, 0), ["bus", "train"], [])


def test_pixel_formats_are_converted_to_rgb(tmp_path):
    Image.fromarray(np.full((9, 9), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (9, 9), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    write_image(tmp_path / "print.jpg", (0, 0, 255), mode="CMYK")
    write_image(tmp_path / "palette.gif", (0, 255, 0))
    files = [tmp_path / name for name in ("deep.png", "clear.png", "print.jpg", "palette.gif")]
    expected = [(128, 128, 128), (255, 255, 255), (0, 0, 255), (0, 255, 0)]
    np.testing.assert_allclose(read_images(files, 8)[:, 4, 4], expected, atol=2)


def test_exif_orientation_is_applied_to_a_jpeg(tmp_path):
    pixels = np.zeros((16, 16), np.uint8)
    pixels[:, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees: the left side is the top
    Image.fromarray(pixels).save(tmp_path / "x.jpg", exif=exif)
    image = read_images([tmp_path / "x.jpg"], 8)[0]
    assert image[0].min() > 200 > 50 > image[-1].max()


@pytest.mark.parametrize("name", ["empty.png", "truncated file.jpg", "phone.HEIC"])
def test_unreadable_images_are_reported(name, tmp_path):
    directory = create_irregular_directory(tmp_path) / "red things"
    content = write_image(directory / "intact.jpg", size=(300, 300)).read_bytes()
    (directory / name).write_bytes(content[:-500] if "truncated" in name else b"")
    (directory / "zero.png").touch()
    with pytest.raises(StudyError, match=f"cannot read the image .*{name}.*\n.*zero.png"):
        prepare_data(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["loose.png"], "contains no class directory"),
        (["fit/a/0.png", "fit/b/0.png", "held/a/0.png"], "both contain a directory a.*Arrange"),
        (["a/train/0.png", "a/test/0.png", "b/train/0.png"], "both contain a directory train"),
        (["train/a/0.png", "holdout/a/0.png"], "not clear which are splits"),
        (["val/a/0.png", "test/a/0.png"], "not clear which are splits"),
        (["train1/a/0.png", "train2/a/0.png", "test/a/0.png"], "not clear which are splits"),
        (["set/train/a/0.png", "set/test/a/0.png", "docs/0.png"], "set looks like a whole data"),
        (["a/0.png", "b/0.png", "set/a/0.png", "set/b/0.png"], "set looks like a whole data"),
        (["docs/0.png", *(f"set/{n % 2}/{n}.png" for n in range(12))], "set looks like a whole"),
        (["train/a/0.png", "test/0.png"], "has no classes. If its images have no labels"),
        (["training_set/0.png", "test_set/0.png"], "training_set contains no class directory"),
        ([f"{name}/{n}.png" for name in "ab" for n in range(9)], "1 distinct images, too few"),
        (["train/a/0.png", "test/b/0.png"], "has the class b, which train/ lacks"),
    ],
)
def test_ambiguous_layout_is_rejected(files, message, tmp_path):
    for file in files:
        write_image(tmp_path / file)
    with pytest.raises(StudyError, match=message):
        prepare_data(tmp_path)


def test_symlinked_directory_is_rejected(tmp_path):
    (create_irregular_directory(tmp_path / "images") / "linked").symlink_to(
        write_image(tmp_path / "x/0.png").parent
    )
    with pytest.raises(StudyError, match="linked is a symbolic link to a directory"):
        prepare_data(tmp_path / "images")


def write_noise_images(directory, count=10, level=0, suffix=".png", seed=None):
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed or zlib.crc32("/".join(directory.parts[-3:]).encode()))
    for index in range(count):
        pixels = rng.integers(level, level + 100, (8, 8), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}{suffix}")


def test_resnet_rejects_a_single_class(tmp_path):
    write_noise_images(tmp_path / "a")
    with pytest.raises(StudyError, match="needs at least two"):
        prepare_data(tmp_path)


@pytest.mark.parametrize(
    ("directories", "sizes"),
    [
        (["training_set", "test_set"], (27, 3, 6)),
        (["seg_train/seg_train", "seg_test/seg_test"], (27, 3, 6)),
        (["archive/TrainData", "archive/TestData"], (27, 3, 6)),
        (["train", "validation"], (27, 3, 6)),
        (["train2017", "test2017", "val2017"], (30, 9, 6)),
        (["pets"], (22, 2, 6)),
    ],
)
def test_common_split_names_are_recognized(directories, sizes, tmp_path):
    for directory, count in zip(directories, (10, 2, 3), strict=False):
        for name, level in (("dark", 0), ("grey", 75), ("light", 150)):
            write_noise_images(tmp_path / directory / name, count, level)
    write_image(tmp_path / "preview.png")
    data = prepare_data(tmp_path)
    assert tuple(data.sizes[name] for name in ("train", "validation", "test")) == sizes
    for images, labels in data.splits.values():
        np.testing.assert_allclose(images.mean((1, 2, 3)), 50 + 75 * labels, atol=20)


def test_classes_may_share_a_single_subdirectory_name(tmp_path):
    for name in ("n01", "n02", "toy train"):
        write_noise_images(tmp_path / name / "images" if name[0] == "n" else tmp_path / name)
    assert set(list_images(tmp_path).labels) == {0, 1, 2}


def test_skipped_paths_are_reported(tmp_path, capsys):
    for directory in ("train/a", "train/b", "test/a", "unlabelled"):
        write_noise_images(tmp_path / directory)
    prepare_data(tmp_path)
    assert f"in no class: {tmp_path / 'unlabelled'}\n" in capsys.readouterr().out


def test_duplicates_share_a_split_regardless_of_name_and_format(tmp_path):
    for seed, name in enumerate("ab", 1):
        write_noise_images(tmp_path / name, 20, seed=seed)
        write_noise_images(tmp_path / name, 20, suffix=" copy.bmp", seed=seed)
    data = prepare_data(tmp_path)
    distinct = [{image.tobytes() for image in images} for images, _ in data.splits.values()]
    assert sum(map(len, distinct)) == len(set().union(*distinct)) == 40
    assert data.sizes == {"train": 58, "test": 16, "validation": 6}
    assert data.split_statistics["repeated"] == 0


@given(st.lists(st.integers(0, 30), min_size=9, max_size=60).filter(lambda v: len(set(v)) > 2))
def test_grouping_keeps_all_indices_and_moves_only_duplicates(values):
    order = np.random.default_rng(0).permutation(len(values))
    splits = dict(zip("abc", np.split(order, [5, 7]), strict=True))
    images, grouped = np.array(values), group_duplicates(splits, np.array(values))
    assert sorted(np.concatenate(list(grouped.values()))) == list(range(len(values)))
    assert all(map(len, grouped.values()))
    assert sum(len(set(images[indices])) for indices in grouped.values()) == len(set(values))
    np.testing.assert_equal(group_duplicates(splits, np.arange(len(values))), splits)


def test_overlap_between_split_directories_is_reported(tmp_path, capsys):
    for name in "ab":
        write_noise_images(tmp_path / "train" / name, seed=ord(name))
    write_noise_images(tmp_path / "test/a", seed=ord("a"))
    write_noise_images(tmp_path / "test/b")
    data = prepare_data(tmp_path)
    assert data.split_statistics["repeated"] == 10
    assert "10 of the 20 test images are training images too" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", [".pnm", ".tga", ".pcx", ".sgi", ".dib", ".PNG"])
def test_all_pillow_formats_are_read(suffix, tmp_path):
    write_noise_images(tmp_path / "a", 2, suffix=suffix)
    write_noise_images(tmp_path / "b", 2)
    (tmp_path / "b/0.png").rename(tmp_path / "b/download")
    for other in ("1.txt", "labels.json", "weights.h5", "1.CR2"):
        (tmp_path / "b" / other).write_text("0 0.5 0.5")
    listing = list_images(tmp_path)
    assert listing.labels == [0, 0, 1, 1]
    assert read_images(listing.files, 8).shape == (4, 8, 8, 1)


def write_high_depth_image(path, values):
    """Pillow writes neither 16-bit color nor, in every release, a 16-bit PGM."""
    if path.suffix in (".pgm", ".ppm"):
        header = b"P5 16 16 65535\n" if values.ndim == 2 else b"P6 16 16 65535\n"
        path.write_bytes(header + values.astype(">u2").tobytes())
    elif path.suffix == ".tiff":
        Image.fromarray(65535 - values).save(path, tiffinfo={262: 0})  # white is zero
    elif values.ndim == 3:
        if is_gray := values.shape[2] == 1:
            values = np.dstack([values, np.full_like(values, 65535)])
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
        header = struct.pack(">IIBBBBB", 16, 16, 16, 4 if is_gray else 2, 0, 0, 0)
        chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
        framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    else:
        Image.fromarray(values).save(path)


@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high", "shape"),
    [
        (".png", np.uint16, 0, 4095, (16, 16)),
        (".png", np.uint16, 0, 4095, (16, 16, 3)),
        (".png", np.uint16, 0, 4095, (16, 16, 1)),
        (".ppm", np.uint16, 0, 4095, (16, 16, 3)),
        (".tiff", np.uint16, 0, 4095, (16, 16)),
        (".tif", np.uint16, 0, 1023, (16, 16)),
        (".tif", np.uint16, 29_000, 31_000, (16, 16)),
        (".pgm", np.uint16, 0, 65535, (16, 16)),
        (".tif", np.int32, -1024, 3071, (16, 16)),
        (".tif", np.float32, 0, 1, (16, 16)),
    ],
)
def test_high_depth_images_are_scaled_to_the_data_range(suffix, dtype, low, high, shape, tmp_path):
    values = np.linspace(low, high, 2 * np.prod(shape)).astype(dtype).reshape(2, *shape)
    files = [tmp_path / f"{name}{suffix}" for name in ("dark", "light")]
    for file, image in zip(files, values, strict=True):
        write_high_depth_image(file, image)
    images = read_images(files, 16).reshape(values.shape)
    np.testing.assert_allclose(images, (values - float(low)) / (high - low) * 255, atol=0.51)
    assert len(np.unique(images)) == 256


def test_outlier_pixel_does_not_widen_the_range(tmp_path):
    values = np.linspace(0, 4095, 64 * 64).astype(np.uint16).reshape(64, 64)
    values[9, 9] = 65535
    Image.fromarray(values).save(tmp_path / "x.png")
    assert len(np.unique(read_images([tmp_path / "x.png"], 64))) == 256


def test_range_that_makes_other_images_blank_is_rejected(tmp_path):
    values = np.random.default_rng(0).random((5, 8, 8), np.float32)
    values[3, :4] = -9999
    for index, image in enumerate(values):
        Image.fromarray(image).save(tmp_path / f"{index}.tif")
    with pytest.raises(StudyError, match=r"4 images would be blank: .*3\.tif has -9999 to"):
        read_images(sorted(tmp_path.iterdir()), 8)


def test_planar_high_depth_tiff_is_rejected(tmp_path):
    Image.new("RGB", (16, 8)).save(file := tmp_path / "planes.tif")
    planar = (struct.pack("<HHIH", 284, 3, 1, value) for value in (1, 2))
    file.write_bytes(file.read_bytes().replace(b"\x08\0" * 3, b"\x10\0" * 3).replace(*planar))
    with pytest.raises(StudyError, match=r"planes\.tif: Pillow decodes a planar TIFF"):
        read_images([file], 8)


GRADIENT = np.tile(np.linspace(0, 255, 96).astype(np.uint8), (64, 1))


@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(6, -1), (8, 1), (3, 2)])
def test_exif_orientation_is_applied_losslessly(suffix, orientation, quarter_turns, tmp_path):
    exif, files = Image.Exif(), [tmp_path / f"rotated{suffix}", tmp_path / "upright.png"]
    exif[0x0112] = orientation
    Image.fromarray(GRADIENT).save(files[0], exif=exif, lossless=True)
    Image.fromarray(np.rot90(GRADIENT, quarter_turns)).save(files[1])
    np.testing.assert_array_equal(*read_images(files, 32))


def test_malformed_metadata_is_tolerated(tmp_path):
    # An orientation tag, and a resolution tag of the wrong type.
    tags = struct.pack("<HHI4sHHI4s", 274, 3, 1, b"\6", 282, 2, 3, b"72")
    malformed = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    files = [tmp_path / name for name in ("malformed.jpg", "broken.png", "upright.png")]
    Image.fromarray(GRADIENT).save(files[0], exif=malformed)
    Image.fromarray(np.rot90(GRADIENT, -1)).save(files[1], exif=b"Exif\0\0no tags here")
    Image.fromarray(np.rot90(GRADIENT, -1)).save(files[2])
    *decoded, upright = read_images(files, 32)
    np.testing.assert_allclose(decoded, [upright] * 2, atol=2)


def test_pixel_limit_applies_to_the_decoded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10_000)
    monkeypatch.setattr(pixels_module, "MAX_DECODED_PIXELS", 10_000)
    jpeg, png = (write_image(tmp_path / name, size=(640, 480)) for name in ("x.jpg", "x.png"))
    np.testing.assert_allclose(read_images([jpeg], 8)[0, 4, 4], (200, 30, 30), atol=2)
    with pytest.raises(StudyError, match="more than 10,000 pixels"):
        read_images([png], 8)
    assert Image.MAX_IMAGE_PIXELS == 10_000
