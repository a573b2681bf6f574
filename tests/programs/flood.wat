;; Writes 64 KiB blocks of text lines to stdout for ever, ignoring errors.
(module
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 2)
  (data (i32.const 0) "\00\00\01\00\00\00\01\00") ;; an iovec: all of the second page
  (data (i32.const 16) "flood flood flood flood flood flood flood flood flood flood 64B\n")
  (func (export "_start")
    (local $at i32)
    (loop $line
      (memory.copy (i32.add (i32.const 65536) (local.get $at)) (i32.const 16) (i32.const 64))
      (local.set $at (i32.add (local.get $at) (i32.const 64)))
      (br_if $line (i32.lt_u (local.get $at) (i32.const 65536))))
    (loop $again
      (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 64)))
      (br $again))))
