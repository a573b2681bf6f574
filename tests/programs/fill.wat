;; Prints "filling" and creates the 1 MiB files f0, f1, f2 ... for ever, ignoring errors.
(module
  (import "wasi_snapshot_preview1" "path_open"
    (func $path_open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_close" (func $fd_close (param i32) (result i32)))
  (memory (export "memory") 2)
  (data (i32.const 0) "\08\00\00\00\08\00\00\00" "filling\n") ;; an iovec, then its text
  (data (i32.const 16) "\00\00\01\00\00\00\01\00") ;; an iovec: all of the second page
  ;; 32: the open file's fd. Up to 128: its name.

  ;; Writes "f" and the number backwards from 128, and returns where the name starts.
  (func $name (param $n i32) (result i32)
    (local $at i32)
    (local.set $at (i32.const 127))
    (loop $digit
      (i32.store8 (local.get $at)
        (i32.add (i32.const 48) (i32.rem_u (local.get $n) (i32.const 10))))
      (local.set $at (i32.sub (local.get $at) (i32.const 1)))
      (br_if $digit (local.tee $n (i32.div_u (local.get $n) (i32.const 10)))))
    (i32.store8 (local.get $at) (i32.const 102))
    (local.get $at))

  (func (export "_start")
    (local $n i32) (local $name i32) (local $blocks i32)
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 64)))
    (loop $file
      (local.set $name (call $name (local.get $n)))
      (local.set $n (i32.add (local.get $n) (i32.const 1)))
      ;; Flags 9: create and truncate. Rights 64: write.
      (br_if $file
        (call $path_open (i32.const 3) (i32.const 0)
          (local.get $name) (i32.sub (i32.const 128) (local.get $name))
          (i32.const 9) (i64.const 64) (i64.const 0) (i32.const 0) (i32.const 32)))
      (local.set $blocks (i32.const 16))
      (loop $block
        (drop (call $fd_write (i32.load (i32.const 32)) (i32.const 16) (i32.const 1) (i32.const 64)))
        (br_if $block (local.tee $blocks (i32.sub (local.get $blocks) (i32.const 1)))))
      (drop (call $fd_close (i32.load (i32.const 32))))
      (br $file))))
