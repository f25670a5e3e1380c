// Modules and inlining, for the symbolizer to name.
extern "C" {
    fn valloc(size: usize) -> *mut u8;
}

mod yard {
    pub struct Crate;

    impl Crate {
        #[inline(always)]
        pub fn fill(size: usize) -> *mut u8 {
            unsafe { crate::valloc(size) }
        }
    }

    #[inline(never)]
    pub fn deliver(size: usize) -> usize {
        Crate::fill(size) as usize + 1
    }
}

fn main() {
    println!("{}", yard::deliver(std::env::args().count()));
}
