// The containers and smart pointers of the standard library, each with parts that only it leads to.
#![allow(dead_code)]
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};

struct Part {
    name: String,
}
trait Item: Send + Sync {
    fn size(&self) -> usize;
}
struct Bundle {
    count: u64,
    part: Part,
}
impl Item for Bundle {
    fn size(&self) -> usize {
        self.part.name.len()
    }
}
struct Link {
    next: Option<Box<Link>>,
    part: Part,
}
enum Value {
    Number(u64),
    Text(String),
    Parts(Vec<Part>),
}
#[derive(Default)]
struct Store {
    vector: Vec<Part>,
    boxed: Vec<Box<dyn Item>>,
    shared: Vec<Arc<Part>>,
    dynamic: Vec<Arc<dyn Item>>,
    slice: Box<[Part]>,
    hash: HashMap<String, Part>,
    set: HashSet<String>,
    tree: BTreeMap<u32, Part>,
    deque: VecDeque<Part>,
    list: Option<Box<Link>>,
    values: Vec<Value>,
}

#[no_mangle]
static STORE: Mutex<Option<Box<Store>>> = Mutex::new(None);

fn part() -> Part {
    Part { name: "n".repeat(100) }
}

#[inline(never)]
fn fill() {
    let mut s = Box::new(Store::default());
    s.slice = (0..7).map(|_| part()).collect();
    for i in 0..50 {
        s.vector.push(part());
        s.boxed.push(Box::new(Bundle { count: 0, part: part() }));
        s.shared.push(Arc::new(part()));
        s.dynamic.push(Arc::new(Bundle { count: 0, part: part() }));
        s.hash.insert("k".repeat(50 + i), part());
        s.set.insert("s".repeat(50 + i));
        s.tree.insert(i as u32, part());
        s.deque.push_back(part());
        s.deque.push_front(part());
        s.list = Some(Box::new(Link { next: s.list.take(), part: part() }));
        s.values.extend([Value::Number(7), Value::Text("t".repeat(60)), Value::Parts(vec![part()])]);
    }
    *STORE.lock().unwrap() = Some(s);
}

struct Local<const N: usize> {
    note: String,
}
impl<const N: usize> Item for Local<N> {
    fn size(&self) -> usize {
        self.note.len() + N
    }
}

// No global leads to these, so only their vtables give their types.
#[inline(never)]
fn make_local() -> (Box<dyn Item>, Vec<Arc<dyn Item>>) {
    (Box::new(Local::<1> { note: part().name }), vec![Arc::new(Local::<2> { note: part().name })])
}

fn main() {
    // Their buffers come first, or they would have old pointers in them.
    let (input, _output) = (std::io::stdin(), std::io::stdout());
    fill();
    let local = make_local();
    println!("ready");
    input.read_line(&mut String::new()).unwrap();
    println!("{}", local.0.size() + local.1[0].size());
}
