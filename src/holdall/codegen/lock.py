"""Held while LLVM is loaded or used. A fork waits for it, or the child would inherit a thread's half-done work."""

import os
import threading

llvm_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release)
