"""Dressing the person in a video file. It needs the `video` extra."""

from metafit.extras import needs_extra

with needs_extra("video"):
    from metafit.video.dressing import ClipReport, Undressed, dress_clip

__all__ = ["ClipReport", "Undressed", "dress_clip"]
