use std::collections::HashMap;

fn index(part: u32) -> HashMap<String, Vec<u32>> {
    let mut words: HashMap<String, Vec<u32>> = HashMap::new();
    for i in 0..1_000_000 {
        words.entry(format!("word {} of part {part}", i % 100_003)).or_default().push(i);
    }
    words
}

fn main() {
    let worker = std::thread::spawn(|| index(1).len());
    println!("{}", index(0).len() + worker.join().unwrap());
}
