// Records stacks through Rust's runtime. Linked with plugin.c, for its `record`.
extern "C" {
    fn record(name: *const u8);
}

#[no_mangle]
#[inline(never)]
fn work(name: &str) -> usize {
    unsafe { record(name.as_ptr()) };
    std::hint::black_box(name.len())
}

fn main() {
    work("main\0");
    std::thread::spawn(|| work("thread\0")).join().unwrap();
}
