package model

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/symbolize"
)

// stackOf reads frames as "function|file:line|module", leaf first.
func stackOf(frames ...string) (stack Stack) {
	for _, frame := range frames {
		parts := strings.Split(frame+"||", "|")
		file, line, _ := strings.Cut(parts[1], ":")
		number, _ := strconv.Atoi(line)
		stack.Frames = append(stack.Frames, NewFrame(symbolize.Line{Function: parts[0], File: file, Line: number}, parts[2]))
	}
	return stack
}

func TestOwner(t *testing.T) {
	const (
		libc     = "||/usr/lib/x86_64-linux-gnu/libc.so.6"
		postgres = "||/usr/lib/postgresql/15/bin/postgres"
		python   = "||/opt/py/bin/python3.12"
		numpy    = "/srv/venv/lib/python3.12/site-packages/numpy/"
		libz     = "||/usr/lib/x86_64-linux-gnu/libz.so.1.2.13"
	)
	// The owner is marked with a star.
	for _, frames := range [][]string{
		{"xmalloc", "xstrdup", "*parse", "main"},
		{"xmalloc", "*main", "__libc_start_main", "_start"},
		{"*leak_malloc", "main", "__libc_start_main"},
		{"*allocate_nodes", "run", "main"},
		{"*preallocate", "run", "main"},
		{"*zmalloc"},
		{"*[lost]"},
		{"*[unused in pool]", "palloc", "parse"},
		{"*strdup" + libc, "[truncated]"},
		{"sqlite3MemMalloc", "dbMallocRawFinish", "*growOpArray"},
		{"libsqlite3.so+0xa7503", "sqlite3Malloc", "*sqlite3VdbeMemGrow"},
		{"xmalloc", "*app+0x10", "app+0x20", "run"},
		{"memset", "arena_bin_refill", "je_malloc", "zmalloc", "*createObject", "main"},
		{"__memset_avx2" + libc, "*main", "__libc_start_call_main" + libc, "app+0x1040"},
		{"postgres+0x5a1" + postgres, "palloc" + postgres, "*makeStringInfo" + postgres, "PostgresMain" + postgres},
		{"AllocSetAllocFromNewBlock", "MemoryContextAllocZero", "*remember", "ExecInterpExpr"},
		{"postgres+0x5a1" + postgres, "palloc" + postgres, "makeStringInfo" + postgres, "*remember||/srv/plugin.so", "PostgresMain" + postgres},
		{"deflateInit2_" + libz, "*compress_reply||/srv/app", "main||/srv/app"},
		{"*deflateInit2_" + libz, "main||/usr/bin/gzip"},
		{"operator new", "std::vector<int, std::allocator<int> >::_M_realloc_insert<int>", "Pool<Job>::allocate", "*Queue<Job>::add", "std::thread::_State_impl<F>::_M_run"},
		{"*(anonymous namespace)::load", "main"},
		{"alloc::alloc::alloc", "<alloc::alloc::Global as core::alloc::Allocator>::allocate", "<T as alloc::string::ToString>::to_string",
			"hashbrown::raw::RawTable<T,A>::reserve_rehash", "<[u8]>::to_vec", "*app::load", "std::rt::lang_start", "main"},
		{"<alloc::vec::Vec<app::Job> as core::clone::Clone>::clone", "*<app::Queue as core::clone::Clone>::clone", "app::main"},
		{"grow|/home/a/.cargo/registry/src/slab-0.4/lib.rs:9", "*app::load|src/main.rs:3"},
		{"PyDataMem_UserNEW||" + numpy + "_core/umath.so", "ones|" + numpy + "numeric.py:9", "*do_alloc|/srv/job.py:7", "<module>|/srv/job.py:20", "Py_RunMain" + python},
		{"list_resize" + python, "JSONDecoder.decode|/opt/py/lib/python3.12/json/decoder.py:3", "__create_fn__.<locals>.__init__|<string>:2|[python]", "*__init__|job.py:7"},
		{"PyDataMem_UserNEW||" + numpy + "_core/umath.so", "*ones|" + numpy + "numeric.py:9", "_run_code|<frozen runpy>:88|[python]", "Py_RunMain" + python},
		{"deflateInit2_" + libz, "Java_java_util_zip_Deflater_init||/opt/java/lib/libzip.so", "java.util.zip.Deflater.<init>|java/util/zip/Deflater.java:2",
			"[unknown Java method]", "*shop.Service.upload|shop/Service.java:31", "java.lang.Thread.run"},
		{"sqlite3_step||/srv/py/lib/libsqlite3.so.0.8", "pysqlite_execute||/srv/py/lib/python3.12/lib-dynload/_sqlite3.so", "*save|job.py:7"},
		{"*my_parse||/srv/libmine.so", "ffi_call||/usr/lib/libffi.so.8", "save|job.py:7"},
		{"os::malloc||/opt/java/lib/server/libjvm.so", "Arena::grow||/opt/java/lib/server/libjvm.so", "*OopFlow::make||/opt/java/lib/server/libjvm.so"},
		{"os::malloc||/opt/java/lib/server/libjvm.so", "java.nio.ByteBuffer.allocateDirect||[java]", "*shop.Pool.realloc||[java]", "shop.Main.run||[java]"},
		{"rocksdb::Arena::NewBlock||/tmp/librocksdbjni42.so", "org.rocksdb.RocksDB.put|RocksDB.java", "*shop.Store.put|Store.java:9"},
		{"app+0x4f1||/srv/app", "runtime.cgocall|cgocall.go:1", "main._Cfunc_keep|_cgo_gotypes.go:4", "*main.serve|main.go:8"},
		{"_cgo_8a1_Cfunc__Cmalloc", "runtime.asmcgocall|/go/src/runtime/asm_amd64.s:9", "main._Cfunc_CString|_cgo_gotypes.go:4", "*shop/store.Put|shop/store/put.go:8"},
		{"bytes.growSlice|bytes/buffer.go:2", "go.uber.org/zap.New|go.uber.org/zap@v1.2.0/l.go:3", "*main.serve|main.go:8", "net/http.(*conn).serve|net/http/server.go:1"},
	} {
		want := slices.IndexFunc(frames, func(frame string) bool { return frame[0] == '*' })
		frames[want] = frames[want][1:]
		if got := stackOf(frames...).Owner(); got != want {
			t.Errorf("%q is known by %s, want %s", frames, frames[got], frames[want])
		}
	}
}
