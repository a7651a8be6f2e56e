import io
import tarfile
import zipfile


def zipped(files, encoding=None):
    """With an encoding, names are stored as Windows does: in it, and unmarked."""
    stand_ins = {}
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, (name, data) in enumerate(files.items()):
            if encoding:
                raw = name.encode(encoding)
                name = f"{number}".ljust(len(raw), "#")
                stand_ins[name.encode()] = raw
            (info := zipfile.ZipInfo(name)).create_system = 0 if encoding else 3
            archive.writestr(info, data, zipfile.ZIP_DEFLATED)
    data = file.getvalue()
    for stand_in, raw in stand_ins.items():
        data = data.replace(stand_in, raw)
    return data


def tarred(files, mode="w", **options):
    """A value is bytes, or (type, target) for a link."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, **options) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, tuple):
                (info.type, info.linkname), data = data, b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()
