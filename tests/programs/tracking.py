"""A library that buffers what it is given."""

__version__ = "4.2"


class Run:
    def __init__(self):
        self._scalar, self._pending_uploads = None, []

    def log_scalar(self, value):
        self._scalar = value

    def log_image(self, image):
        self._pending_uploads.append(image)
