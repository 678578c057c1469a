import signal

from minidl.support import interrupts


def test_the_private_signal_module_sets_and_reads_the_handlers_of_the_public_one():
    def handler(number, frame):
        pass

    before = signal.signal(signal.SIGTERM, handler)
    try:
        assert interrupts.signal.getsignal(signal.SIGTERM) is handler
        interrupts.signal.signal(signal.SIGTERM, signal.default_int_handler)
        assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        assert not callable(interrupts.signal.getsignal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
