import contextlib
@contextlib.contextmanager
def suggesting_parts(*a):
    yield
