import io

from splitserve.launch.command import write_line


def test_a_line_that_scripts_read_is_one_write_even_without_a_buffer():
    writes = []

    class Pipe(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            writes.append(bytes(data))
            return len(data)

    write_line("Listening on http://127.0.0.1:1", io.TextIOWrapper(Pipe(), write_through=True))
    assert writes == [b"Listening on http://127.0.0.1:1\n"]
