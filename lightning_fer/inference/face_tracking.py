"""Links the face detections of a video's frames into tracks, and selects one face."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_fer.data.face_detection import Box, Detection, are_overlapping

Track = dict[int, Box]  # by frame index


class TrackedFace(NamedTuple):
    boxes: Track
    has_other_faces: bool


def track_face(detections: Sequence[Sequence[Detection]]) -> TrackedFace:
    """Select the track with the largest sum of box widths. `detections` has each frame's, by descending score.

    A track that shares no frame with the selected ones is taken as the same person in another position.
    """
    selected: Track = {}
    has_other_faces = False
    for track in sorted(_find_tracks(detections), key=lambda track: -sum(box.width for box in track.values())):
        if selected.keys().isdisjoint(track):
            selected |= track
        else:
            has_other_faces = True
    return TrackedFace(selected, has_other_faces)


def _find_tracks(detections: Sequence[Sequence[Detection]]) -> list[Track]:
    # The detections that belong to no track yet. Only those that are confident in two consecutive frames stay so.
    unassigned = [
        [Detection(box, is_confident and _is_confirmed(detections, index, box)) for box, is_confident in frame]
        for index, frame in enumerate(detections)
    ]
    tracks = []
    for start in range(len(unassigned)):
        while seed := next((box for box, is_confident in unassigned[start] if is_confident), None):
            track = {start: seed}
            track |= _extend_track(unassigned, seed, range(start + 1, len(unassigned)))
            track |= _extend_track(unassigned, seed, range(start - 1, -1, -1))
            for index, box in track.items():
                unassigned[index] = [other for other in unassigned[index] if not _contains_center(box, other.box)]
            tracks.append(track)
    return tracks


def _is_confirmed(detections: Sequence[Sequence[Detection]], index: int, box: Box) -> bool:
    adjacent_frames = (detections[other] for other in (index - 1, index + 1) if 0 <= other < len(detections))
    return any(other.is_confident and are_overlapping(other.box, box) for frame in adjacent_frames for other in frame)


def _extend_track(detections: Sequence[Sequence[Detection]], box: Box, indices: Iterable[int]) -> Track:
    """Follow `box` at any score. After a frame without a match, only a confident detection resumes the track."""
    track: Track = {}
    is_lost = False
    for index in indices:
        eligible = (other.box for other in detections[index] if other.is_confident or not is_lost)
        match = next((other for other in eligible if are_overlapping(other, box)), None)
        is_lost = match is None
        if match is not None:
            box = track[index] = match
    return track


def _contains_center(box: Box, other: Box) -> bool:
    """The detector often returns a second, smaller box within one face."""
    return 0 <= other.x + other.width / 2 - box.x <= box.width and 0 <= other.y + other.height / 2 - box.y <= box.height
