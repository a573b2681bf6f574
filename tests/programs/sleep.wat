;; Prints "asleep", sleeps for the seconds in its first argument, and prints "awake".
(module
  (import "wasi_snapshot_preview1" "args_get" (func $args_get (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "poll_oneoff"
    (func $poll_oneoff (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 1)
  (data (i32.const 0) "\08\00\00\00\07\00\00\00" "asleep\n") ;; an iovec, then its text
  (data (i32.const 16) "\18\00\00\00\06\00\00\00" "awake\n") ;; an iovec, then its text
  ;; 128: a subscription to the monotonic clock (id 1), with its timeout at 152.
  ;; 192: the event. 256: argv. 1024: argv's strings.
  (data (i32.const 144) "\01")
  (func (export "_start")
    (local $at i32) (local $digit i64) (local $seconds i64)
    (drop (call $args_get (i32.const 256) (i32.const 1024)))
    (local.set $at (i32.load (i32.const 260)))
    (loop $parse
      (local.set $digit (i64.sub (i64.load8_u (local.get $at)) (i64.const 48)))
      (if (i64.lt_u (local.get $digit) (i64.const 10))
        (then
          (local.set $seconds
            (i64.add (i64.mul (local.get $seconds) (i64.const 10)) (local.get $digit)))
          (local.set $at (i32.add (local.get $at) (i32.const 1)))
          (br $parse))))
    (i64.store (i32.const 152) (i64.mul (local.get $seconds) (i64.const 1_000_000_000)))
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 64)))
    (if (call $poll_oneoff (i32.const 128) (i32.const 192) (i32.const 1) (i32.const 64))
      (then unreachable))
    (drop (call $fd_write (i32.const 1) (i32.const 16) (i32.const 1) (i32.const 64)))))
