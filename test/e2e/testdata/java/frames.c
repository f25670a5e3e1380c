// The native methods of Frames.java.
#include <jni.h>
#include <stdlib.h>

void *volatile kept;

JNIEXPORT void Java_demo_Frames_mallocInC(JNIEnv *env, jclass class, jint size) {
  kept = malloc(size);
}

JNIEXPORT void Java_demo_Frames_callBack(JNIEnv *env, jclass class, jint size) {
  jmethodID inner = (*env)->GetStaticMethodID(env, class, "inner", "(I)V");
  (*env)->CallStaticVoidMethod(env, class, inner, size);
  kept = NULL;  // so that this is no tail call
}
