// Leaks in remember_session, through the standard library's strings and vectors, from two callers on four threads.
use std::collections::HashMap;
use std::hint::black_box;

#[inline(never)]
fn remember_session(sessions: &mut HashMap<u32, Vec<String>>, id: u32) {
    sessions.entry(id).or_default().push(format!("session {id:0200}"));
}

#[inline(never)]
fn render(id: u32) -> String {
    "page ".repeat(id as usize % 100)
}

fn serve() {
    let sessions = Box::leak(Box::default());
    for id in 0..50_000 {
        remember_session(sessions, id);
        if black_box(render(id)).len() % 2 == 0 {
            remember_session(sessions, id / 2);
        }
    }
}

fn main() {
    let start = |i| std::thread::Builder::new().name(format!("worker-{i}")).spawn(serve).unwrap();
    for worker in (0..4).map(start).collect::<Vec<_>>() {
        worker.join().unwrap();
    }
}
