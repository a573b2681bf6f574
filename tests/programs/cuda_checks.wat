;; Makes good and bad CUDA calls on a lease of one device, under the stand-in driver. Exits with the
;; number of the first step that goes otherwise than expected; else prints the device's UUID byte.
(module
  (import "gpumart_cuda" "device_count" (func $device_count (param i32) (result i32)))
  (import "gpumart_cuda" "alloc" (func $alloc (param i32 i64 i32) (result i32)))
  (import "gpumart_cuda" "free" (func $free (param i32) (result i32)))
  (import "gpumart_cuda" "write" (func $write (param i32 i64 i32 i32) (result i32)))
  (import "gpumart_cuda" "read" (func $read (param i32 i64 i32 i32) (result i32)))
  (import "gpumart_cuda" "load" (func $load (param i32 i32 i32 i32 i32 i32) (result i32)))
  (import "gpumart_cuda" "launch" (func $launch (param i32 i32 i32 i32) (result i32)))
  (import "gpumart_cuda" "wait" (func $wait (param i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $fd_write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $proc_exit (param i32)))
  (memory (export "memory") 1)
  ;; 16: a count or a handle, as a call gives it. 64: a kernel's argument. 128: 64 bytes read back.
  ;; From 4096: up to 4,097 handles.
  (data (i32.const 0) "\08\00\00\00\03\00\00\00" "??\n") ;; an iovec, then its text
  (data (i32.const 32) ;; a shape: one block of one thread
    "\01\00\00\00" "\01\00\00\00" "\01\00\00\00"
    "\01\00\00\00" "\01\00\00\00" "\01\00\00\00" "\00\00\00\00")
  (data (i32.const 256) "0123456789abcdef")
  (data (i32.const 288) "which")
  (data (i32.const 304) "fault")
  (data (i32.const 320) "this is no PTX")
  (data (i32.const 512) ;; 129 bytes
    ".version 6.0\n"
    ".target sm_70\n"
    ".address_size 64\n"
    ".visible .entry which(.param .u64 buffer) { ret; }\n"
    ".visible .entry fault() { trap; }\n")

  (global $OK i32 (i32.const 0))
  (global $INVALID i32 (i32.const 2))
  (global $QUOTA i32 (i32.const 3))
  (global $DRIVER i32 (i32.const 4))

  (func $expect (param $step i32) (param $expected i32) (param $got i32)
    (if (i32.ne (local.get $got) (local.get $expected))
      (then (call $proc_exit (local.get $step)))))

  (func $new_buffer (param $step i32) (result i32)
    (call $expect (local.get $step) (global.get $OK)
      (call $alloc (i32.const 0) (i64.const 64) (i32.const 16)))
    (i32.load (i32.const 16)))

  ;; Both kernels have names of five letters.
  (func $new_kernel (param $step i32) (param $name i32) (result i32)
    (call $expect (local.get $step) (global.get $OK)
      (call $load (i32.const 0) (i32.const 512) (i32.const 129) (local.get $name) (i32.const 5)
        (i32.const 16)))
    (i32.load (i32.const 16)))

  (func $launch_with (param $kernel i32) (param $kind i32) (param $value i32) (result i32)
    (i32.store (i32.const 64) (local.get $kind))
    (i64.store (i32.const 72) (i64.extend_i32_u (local.get $value)))
    (call $launch (local.get $kernel) (i32.const 32) (i32.const 64) (i32.const 1)))

  (func $expect_zeroes (param $step i32) (param $buffer i32)
    (local $at i32)
    ;; A read that copies nothing must not pass.
    (memory.fill (i32.const 128) (i32.const 0xff) (i32.const 64))
    (call $expect (local.get $step) (global.get $OK)
      (call $read (local.get $buffer) (i64.const 0) (i32.const 128) (i32.const 64)))
    (loop $scan
      (call $expect (local.get $step) (i32.const 0) (i32.load offset=128 (local.get $at)))
      (local.set $at (i32.add (local.get $at) (i32.const 4)))
      (br_if $scan (i32.lt_u (local.get $at) (i32.const 64)))))

  (func $slot (param $index i32) (result i32)
    (i32.add (i32.const 4096) (i32.mul (local.get $index) (i32.const 4))))

  ;; Allocates 1-byte buffers until the quota refuses one, and returns how many it got.
  (func $exhaust_buffers (param $step i32) (result i32)
    (local $count i32) (local $status i32)
    (loop $more
      (local.set $status (call $alloc (i32.const 0) (i64.const 1) (call $slot (local.get $count))))
      (if (i32.eqz (local.get $status))
        (then
          (local.set $count (i32.add (local.get $count) (i32.const 1)))
          (br_if $more (i32.le_u (local.get $count) (i32.const 4096))))))
    (call $expect (local.get $step) (global.get $QUOTA) (local.get $status))
    (local.get $count))

  (func $free_buffers (param $step i32) (param $count i32)
    (loop $more
      (if (local.get $count)
        (then
          (local.set $count (i32.sub (local.get $count) (i32.const 1)))
          (call $expect (local.get $step) (global.get $OK)
            (call $free (i32.load (call $slot (local.get $count)))))
          (br $more)))))

  (func $print_hex (param $byte i32)
    (i32.store8 (i32.const 8) (i32.load8_u offset=256 (i32.shr_u (local.get $byte) (i32.const 4))))
    (i32.store8 (i32.const 9) (i32.load8_u offset=256 (i32.and (local.get $byte) (i32.const 15))))
    (drop (call $fd_write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 16))))

  (func (export "_start")
    (local $buffer i32) (local $freed i32) (local $which i32)

    ;; 1: the lease has one device. 2: so there is no device 1.
    (call $expect (i32.const 1) (global.get $OK) (call $device_count (i32.const 16)))
    (call $expect (i32.const 1) (i32.const 1) (i32.load (i32.const 16)))
    (call $expect (i32.const 2) (global.get $INVALID)
      (call $alloc (i32.const 1) (i64.const 64) (i32.const 16)))

    ;; 3: a buffer of no bytes. 4: one of 1 TiB. 5: a fresh one holds zeroes.
    (call $expect (i32.const 3) (global.get $INVALID)
      (call $alloc (i32.const 0) (i64.const 0) (i32.const 16)))
    (call $expect (i32.const 4) (global.get $QUOTA)
      (call $alloc (i32.const 0) (i64.const 0x100_0000_0000) (i32.const 16)))
    (local.set $buffer (call $new_buffer (i32.const 5)))
    (call $expect_zeroes (i32.const 5) (local.get $buffer))

    ;; 6: a write one byte past the end. 7: one whose end wraps around 2^64.
    ;; 8: one from a range that leaves this module's memory.
    (call $expect (i32.const 6) (global.get $INVALID)
      (call $write (local.get $buffer) (i64.const 57) (i32.const 128) (i32.const 8)))
    (call $expect (i32.const 7) (global.get $INVALID)
      (call $write (local.get $buffer) (i64.const -4) (i32.const 128) (i32.const 8)))
    (call $expect (i32.const 8) (global.get $INVALID)
      (call $write (local.get $buffer) (i64.const 0) (i32.const 65532) (i32.const 8)))

    ;; 9: text that is no PTX. 10: text that is.
    (call $expect (i32.const 9) (global.get $DRIVER)
      (call $load (i32.const 0) (i32.const 320) (i32.const 14) (i32.const 288) (i32.const 5)
        (i32.const 16)))
    (local.set $which (call $new_kernel (i32.const 10) (i32.const 288)))

    ;; 11: a launch with a freed buffer. 12: one with an argument of kind 9. 13: a second free.
    (local.set $freed (call $new_buffer (i32.const 11)))
    (call $expect (i32.const 11) (global.get $OK) (call $free (local.get $freed)))
    (call $expect (i32.const 11) (global.get $INVALID)
      (call $launch_with (local.get $which) (i32.const 1) (local.get $freed)))
    (call $expect (i32.const 12) (global.get $INVALID)
      (call $launch_with (local.get $which) (i32.const 9) (local.get $buffer)))
    (call $expect (i32.const 13) (global.get $INVALID) (call $free (local.get $freed)))

    ;; 14: buffers run out. 15: they can all be freed, which makes room for another.
    (call $free_buffers (i32.const 15) (call $exhaust_buffers (i32.const 14)))
    (drop (call $new_buffer (i32.const 15)))

    ;; 16: a kernel runs.
    (call $expect (i32.const 16) (global.get $OK)
      (call $launch_with (local.get $which) (i32.const 1) (local.get $buffer)))
    (call $expect (i32.const 16) (global.get $OK)
      (call $read (local.get $buffer) (i64.const 0) (i32.const 128) (i32.const 1)))

    ;; 17: a kernel that will fault starts. 18: the wait reports it.
    (call $expect (i32.const 17) (global.get $OK)
      (call $launch (call $new_kernel (i32.const 17) (i32.const 304)) (i32.const 32)
        (i32.const 64) (i32.const 0)))
    (call $expect (i32.const 18) (global.get $DRIVER) (call $wait (i32.const 0)))

    (call $print_hex (i32.load8_u (i32.const 128)))))
