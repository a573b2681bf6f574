;; Prints "asleep", sleeps for 80 seconds, which outlasts a first payment, and writes out.txt.
(module
  (import "wasi_snapshot_preview1" "poll_oneoff"
    (func $poll_oneoff (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "path_open"
    (func $path_open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 1)
  (data (i32.const 0) "\08\00\00\00\07\00\00\00" "asleep\n") ;; an iovec, then its text
  (data (i32.const 32) "out.txt")
  ;; 128: a subscription to the monotonic clock (id 1), with its timeout at 152. 192: the event.
  (data (i32.const 144) "\01")
  (func (export "_start")
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 64)))
    (i64.store (i32.const 152) (i64.const 80_000_000_000))
    (drop (call $poll_oneoff (i32.const 128) (i32.const 192) (i32.const 1) (i32.const 64)))
    ;; Flags 9: create and truncate. Rights 64: write. The fd goes to 48.
    (drop (call $path_open (i32.const 3) (i32.const 0) (i32.const 32) (i32.const 7)
      (i32.const 9) (i64.const 64) (i64.const 0) (i32.const 0) (i32.const 48)))
    (drop (call $fd_write (i32.load (i32.const 48)) (i32.const 0) (i32.const 1) (i32.const 64)))))
