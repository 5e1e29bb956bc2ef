"""Image files and directories for tests."""

from PIL import Image


def write_image(path, color=(200, 30, 30), size=(20, 14), mode="RGB"):
    """Write an image of one `color` to `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, color).convert(mode).save(path)
    return path


def create_irregular_directory(root):
    """Fill `root` with two classes of 12 images in mixed formats, and with files to ignore."""
    for index in range(12):
        gray, red = (4 + index,) * 3, (200, 29 + index % 3, 28 + index // 3)
        write_image(root / "café noir" / f"photo {index}.JPG", gray, (30 + index, 17), "L")
        write_image(root / "red things" / "2024" / f"é{index}.png", red, (9, 40 + index), "RGBA")
    for name in (".DS_Store", "notes.txt", "café noir/Thumbs.db", "café noir/._photo 1.JPG"):
        (root / name).write_text("not an image")
    write_image(root / ".ipynb_checkpoints" / "x.png")
    write_image(root / "__MACOSX" / "x.png")
    (root / "empty").mkdir()
    return root
