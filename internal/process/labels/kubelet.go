package labels

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// maxListed is the most names read from one folder. A node has 110 pods by default.
	maxListed = 16384
	// maxListingAge covers a change within the tick of the folder's time at which it was listed.
	maxListingAge = 10 * time.Second

	// The kubelet cuts the name of a container's log link, before its ".log", to this length.
	maxLinkStem = 251
	// maxContainerName and idLength are the longest that follow the pod's name there.
	maxContainerName, idLength = 63, 64
	// uniqueDigits is how much of an ID is enough to rule out a chance match.
	uniqueDigits = 8
)

// workload is what Kubernetes calls a container. No part of it can contain _.
type workload struct{ namespace, pod, container string }

// parsePodFolder reads NAMESPACE_POD_UID.
func parsePodFolder(name string) (uid string, w workload) {
	if parts := strings.Split(name, "_"); len(parts) == 3 {
		return parts[2], workload{namespace: parts[0], pod: parts[1]}
	}
	return "", w
}

// parseContainerLog reads POD_NAMESPACE_CONTAINER-ID.log. A name that was cut is its own key.
func parseContainerLog(name string) (id string, w workload) {
	name, isLog := strings.CutSuffix(name, ".log")
	if dash := strings.LastIndexByte(name, '-'); isLog && dash >= 0 && len(name[dash+1:]) == idLength {
		if parts := strings.Split(name[:dash], "_"); len(parts) == 3 {
			return name[dash+1:], workload{namespace: parts[1], pod: parts[0], container: parts[2]}
		}
	}
	return name, w
}

// workloadAt returns as much as the kubelet's folders tell of a place.
func (r *Reader) workloadAt(p place) workload {
	if w, found := r.containers.find(p.container); found {
		return w
	}
	w, _ := r.pods.find(p.podUID)
	if p.container != "" && len(w.pod+"_"+w.namespace+"_-")+maxContainerName+idLength > maxLinkStem {
		w.container = r.containerOfCutLink(w, p)
	}
	return w
}

// containerOfCutLink tries each container in the pod's folder for the link that it would have with
// this ID. It returns "" if too little is left of the links to tell two apart.
func (r *Reader) containerOfCutLink(w workload, p place) string {
	names, err := readNames(filepath.Join(r.pods.folder, w.namespace+"_"+w.pod+"_"+p.podUID))
	r.report(err)
	var candidates []string
	for _, name := range names {
		beforeID := w.pod + "_" + w.namespace + "_" + name + "-"
		stem := beforeID + p.container
		if _, found := r.containers.find(stem[:min(len(stem), maxLinkStem)]); !found {
			continue
		}
		if len(beforeID)+uniqueDigits <= maxLinkStem {
			return name
		}
		candidates = append(candidates, name)
	}
	if len(candidates) != 1 {
		return ""
	}
	return candidates[0]
}

// listing is the names in one of the kubelet's folders, as last seen.
type listing struct {
	folder string
	parse  func(name string) (key string, w workload)
	report func(error)

	mu               sync.Mutex
	workloads        map[string]workload
	listed, modified time.Time
}

func (l *listing) find(key string) (workload, bool) {
	if key == "" {
		return workload{}, false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, known := l.workloads[key]; !known {
		l.refresh()
	}
	w, known := l.workloads[key]
	return w, known
}

func (l *listing) refresh() {
	info, err := os.Stat(l.folder)
	if err != nil || info.ModTime().Equal(l.modified) && time.Since(l.listed) < maxListingAge {
		l.report(err)
		return
	}
	names, err := readNames(l.folder)
	l.report(err)
	if len(names) == 0 && err != nil {
		return
	}
	l.workloads, l.listed, l.modified = map[string]workload{}, time.Now(), info.ModTime()
	for _, name := range names {
		key, w := l.parse(name)
		l.workloads[key] = w
	}
}

func readNames(path string) ([]string, error) {
	folder, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(maxListed + 1)
	if len(names) > maxListed {
		return names[:maxListed], fmt.Errorf("list %s: more than %d names", path, maxListed)
	}
	if err == io.EOF {
		return nil, nil
	}
	return names, err
}
