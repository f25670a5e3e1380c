package hotspot

// The versions whose encodings are known. Offsets come from the JVM, but their meaning does not.
const oldestVersion, newestVersion = 11, 25

// layout has the sizes of the JVM's structures, and the offsets of the fields that are read.
type layout struct {
	version uint64

	heap  struct{ memory, segmentMap, log2Segment, low, lowBoundary, highBoundary uint64 }
	block struct{ size, used uint64 }
	// Up to 22, code, deopt, deoptHandle and scopes are addresses. Later they are offsets.
	blob    struct{ name, length, frameWords, frameComplete, code, data, mutable, relocations uint64 }
	nmethod struct{ size, method, compileID, originalPC, deopt, deoptHandle, immutable, pcs, pcsEnd, scopes, metadata uint64 }
	pcDesc  struct{ size, pc, scope uint64 }

	method      struct{ size, constMethod, access, flags uint64 }
	constMethod struct{ size, pool, words, flags, codeBytes, name uint64 }
	pool        struct{ size, holder, length, source uint64 }
	class       struct{ size, name, loader, pool, source uint64 }
	loader      struct{ size, object, next, ofOneClass uint64 }
	symbol      struct{ length, body uint64 }
}

func newLayout(s *structs, version uint64) *layout {
	l := &layout{version: version}
	l.readCode(s)
	l.readClasses(s)
	return l
}

func (l *layout) readCode(s *structs) {
	h := &l.heap
	h.memory, h.segmentMap, h.log2Segment = s.need("CodeHeap::_memory"), s.need("CodeHeap::_segmap"), s.need("CodeHeap::_log2_segment_size")
	h.low, h.lowBoundary, h.highBoundary = s.need("VirtualSpace::_low"), s.need("VirtualSpace::_low_boundary"), s.need("VirtualSpace::_high_boundary")
	l.block.size, l.block.used = s.need("HeapBlock"), s.need("HeapBlock::Header::_used")
	l.pcDesc.size, l.pcDesc.pc, l.pcDesc.scope = s.need("PcDesc"), s.need("PcDesc::_pc_offset"), s.need("PcDesc::_scope_decode_offset")

	b, n := &l.blob, &l.nmethod
	b.name, b.length = s.need("CodeBlob::_name"), s.need("CodeBlob::_size")
	b.frameWords, b.frameComplete = s.need("CodeBlob::_frame_size"), s.need("CodeBlob::_frame_complete_offset")
	n.size, n.compileID = s.need("nmethod"), s.need("nmethod::_compile_id")
	n.originalPC, n.pcs = s.need("nmethod::_orig_pc_offset"), s.need("nmethod::_scopes_pcs_offset")
	if l.version < 23 {
		b.code, n.method = s.need("CodeBlob::_code_begin"), s.need("CompiledMethod::_method")
		n.deopt, n.deoptHandle = s.need("CompiledMethod::_deopt_handler_begin"), s.need("CompiledMethod::_deopt_mh_handler_begin")
		n.pcsEnd, n.scopes = s.need("nmethod::_dependencies_offset"), s.need("CompiledMethod::_scopes_data_begin")
	} else {
		b.code, n.method = s.need("CodeBlob::_code_offset"), s.need("nmethod::_method")
		n.deopt, n.deoptHandle = s.need("nmethod::_deopt_handler_offset"), s.need("nmethod::_deopt_mh_handler_offset")
		n.immutable, n.scopes = s.need("nmethod::_immutable_data"), s.need("nmethod::_scopes_data_offset")
	}
	if l.version < 25 {
		b.data, n.metadata = s.need("CodeBlob::_data_offset"), s.need("nmethod::_metadata_offset")
	} else {
		b.mutable, b.relocations = s.need("CodeBlob::_mutable_data"), s.need("CodeBlob::_relocation_size")
	}
}

func (l *layout) readClasses(s *structs) {
	m, c, p, k := &l.method, &l.constMethod, &l.pool, &l.class
	m.size, m.constMethod, m.access = s.need("Method"), s.need("Method::_constMethod"), s.need("Method::_access_flags")
	if l.version < 21 {
		m.flags = s.need("Method::_flags")
	}
	c.size, c.pool, c.words = s.need("ConstMethod"), s.need("ConstMethod::_constants"), s.need("ConstMethod::_constMethod_size")
	c.flags = s.need("ConstMethod::_flags", "ConstMethod::_flags._flags")
	c.codeBytes, c.name = s.need("ConstMethod::_code_size"), s.need("ConstMethod::_name_index")
	p.size, p.holder, p.length = s.need("ConstantPool"), s.need("ConstantPool::_pool_holder"), s.need("ConstantPool::_length")
	k.size, k.name, k.loader = s.need("InstanceKlass"), s.need("Klass::_name"), s.need("Klass::_class_loader_data")
	k.pool = s.need("InstanceKlass::_constants")
	if s.has("InstanceKlass::_source_file_name_index") {
		k.source = s.need("InstanceKlass::_source_file_name_index")
	} else {
		p.source = s.need("ConstantPool::_source_file_name_index")
	}
	l.loader.size, l.loader.object, l.loader.next = s.need("ClassLoaderData"), s.need("ClassLoaderData::_class_loader"), s.need("ClassLoaderData::_next")
	l.loader.ofOneClass = s.need("ClassLoaderData::_has_class_mirror_holder", "ClassLoaderData::_is_unsafe_anonymous", "ClassLoaderData::_is_anonymous")
	l.symbol.length, l.symbol.body = s.need("Symbol::_length", "Symbol::_length_and_refcount"), s.need("Symbol::_body")
	if !s.has("Symbol::_length") {
		l.symbol.length += 2 // 12 to 14 keep it in the upper half
	}
}
