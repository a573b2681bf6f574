;; Has the stand-in driver's `snoop` kernel open the path in the first argument. Exits 1 if it could
;; and 0 if it could not; 2 if there is no argument, and 10 plus the status if a call fails.
(module
  (import "gpumart_cuda" "alloc" (func $alloc (param i32 i64 i32) (result i32)))
  (import "gpumart_cuda" "write" (func $write (param i32 i64 i32 i32) (result i32)))
  (import "gpumart_cuda" "read" (func $read (param i32 i64 i32 i32) (result i32)))
  (import "gpumart_cuda" "load" (func $load (param i32 i32 i32 i32 i32 i32) (result i32)))
  (import "gpumart_cuda" "launch" (func $launch (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "args_sizes_get"
    (func $args_sizes_get (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "args_get" (func $args_get (param i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $proc_exit (param i32)))
  (memory (export "memory") 2)
  ;; 0: the count of arguments. 4: their size. 8: the kernel's handle. 12: the byte read back.
  ;; From 1024: the arguments' pointers. From 65536: up to 64 KiB of their strings.
  (data (i32.const 32) ;; a shape: one block of one thread
    "\01\00\00\00" "\01\00\00\00" "\01\00\00\00"
    "\01\00\00\00" "\01\00\00\00" "\01\00\00\00" "\00\00\00\00")
  (data (i32.const 64) "\01") ;; a kernel's argument: a buffer, whose handle is at 72
  (data (i32.const 128) "snoop")
  (data (i32.const 256) ;; 93 bytes
    ".version 6.0\n"
    ".target sm_70\n"
    ".address_size 64\n"
    ".visible .entry snoop(.param .u64 path) { ret; }\n")

  (func $check (param $status i32)
    (if (local.get $status)
      (then (call $proc_exit (i32.add (i32.const 10) (local.get $status))))))

  (func (export "_start")
    (local $path i32) (local $size i32) (local $buffer i32)
    (drop (call $args_sizes_get (i32.const 0) (i32.const 4)))
    (if (i32.lt_u (i32.load (i32.const 0)) (i32.const 2))
      (then (call $proc_exit (i32.const 2))))
    (drop (call $args_get (i32.const 1024) (i32.const 65536)))
    ;; From the path to the end of the strings, which takes in its NUL.
    (local.set $path (i32.load (i32.const 1028)))
    (local.set $size
      (i32.sub (i32.add (i32.const 65536) (i32.load (i32.const 4))) (local.get $path)))

    (call $check (call $alloc (i32.const 0) (i64.extend_i32_u (local.get $size)) (i32.const 72)))
    (local.set $buffer (i32.load (i32.const 72)))
    (call $check
      (call $write (local.get $buffer) (i64.const 0) (local.get $path) (local.get $size)))
    (call $check (call $load (i32.const 0) (i32.const 256) (i32.const 93)
      (i32.const 128) (i32.const 5) (i32.const 8)))
    (call $check
      (call $launch (i32.load (i32.const 8)) (i32.const 32) (i32.const 64) (i32.const 1)))
    (call $check (call $read (local.get $buffer) (i64.const 0) (i32.const 12) (i32.const 1)))
    (call $proc_exit (i32.load8_u (i32.const 12)))))
