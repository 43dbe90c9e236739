"""What the HIP double has recorded in a folder, for every process that used it."""

HELD = ("allocations", "pins", "streams", "events", "modules")


def tally(folder, pid):
    lines = (folder / f"{pid}.tally").read_text().rstrip("\0").splitlines()
    return {name: int(count) for name, count in map(str.split, lines)}


def complaints(folder):
    """Every fault and leak. The processes must have ended."""
    found = [f"fault: {line}" for file in sorted(folder.glob("*.faults")) for line in file.read_text().splitlines()]
    for file in sorted(folder.glob("*.tally")):
        counts = tally(folder, file.stem)
        found += [f"leak: {counts[name]} {name}" for name in HELD if counts[name]]
    return found
