package typegraph

import (
	"strings"
	"testing"
)

func TestNamesAreShortened(t *testing.T) {
	long := "shop::" + strings.Repeat("N", 60)
	for name, want := range map[string]string{
		"std::__1::vector<long unsigned int, std::__1::allocator<long unsigned int> >":                       "std::vector<unsigned long>",
		"std::_Sp_counted_ptr_inplace<shop::Order, std::allocator<void>, (__gnu_cxx::_Lock_policy)2>":        "shop::Order",
		"alloc::sync::ArcInner<std::sync::mutex::Mutex<alloc::vec::Vec<shop::Order, alloc::alloc::Global>>>": "Mutex<Vec<shop::Order>>",
		"alloc::boxed::Box<dyn core::ops::function::Fn() -> u8, alloc::alloc::Global>":                       "Box<dyn Fn() -> u8>",
		"(anonymous namespace)::Cache<int>::Entry":                                                           "Cache<int>::Entry",
		"std::map<int, std::pair<" + long + ", " + long + "> >":                                              "std::map<int, std::pair<…>>",
		"a<b":                    "a<b",
		strings.Repeat("x", 200): strings.Repeat("x", maxNameBytes) + "…",
	} {
		if got := shorten(name); got != want {
			t.Errorf("%s became %s, want %s", name, got, want)
		}
	}
}
