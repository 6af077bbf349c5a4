"""Keeps a step from ending inside an image whose tokens all see each other, as in Gemma."""

from kvgrove.request import SequenceState


def extend_over_images(chunks: dict[SequenceState, int]) -> None:
    """End each chunk before or after such an image. One may grow beyond the step's budget.

    Otherwise an image that is larger than its prompt's share of a step would never be computed.
    """
    may_grow = True
    for seq, count in chunks.items():
        if count and (run := _run_around(seq, count)):
            start, end = run
            grows = start <= 0 and may_grow
            chunks[seq] = end if grows else max(0, start)
            may_grow &= not grows


def cut_before_images(
    sequences: list[SequenceState], counts: list[int]
) -> tuple[list[SequenceState], list[int]]:
    """Shorten the chunks that lack of room has ended inside such an image. Some may be dropped."""
    kept = {
        seq: run[0] if (run := _run_around(seq, count)) else count
        for seq, count in zip(sequences, counts, strict=True)
    }
    return [seq for seq in kept if kept[seq] > 0], [count for count in kept.values() if count > 0]


def has_pending_image(seq: SequenceState) -> bool:
    """Return whether such an image is among a sequence's pending tokens."""
    runs = seq.request.images.bidirectional if seq.request.images else ()
    return bool(runs) and len(seq.sequence) - seq.num_pending < runs[-1][1]


def _run_around(seq: SequenceState, count: int) -> tuple[int, int] | None:
    """Return the run in which so many tokens would end, counted from the first of them."""
    if seq.request.images is None or count == seq.num_pending:
        return None
    position = len(seq.sequence) - seq.num_pending
    runs = ((start - position, end - position) for start, end in seq.request.images.bidirectional)
    return next((run for run in runs if run[0] < count < run[1]), None)
