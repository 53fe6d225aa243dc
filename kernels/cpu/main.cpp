// Compiles a kernel source, unchanged, as plain C++.
#define HS_QUOTE_(text) #text
#define HS_QUOTE(text) HS_QUOTE_(text)
#include HS_QUOTE(HS_SOURCE)
